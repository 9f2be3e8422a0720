"""Joining modules into one, on small packages whose answers are known."""

import textwrap
from pathlib import Path

import pytest

from aptos.kaggle.bundler import BundlingError, bundle


def joined(**modules):
    """The text for `result` of the module `main`, and what that returns."""
    Path("demo").mkdir()
    for name, source in modules.items():
        Path(f"demo/{name}.py").write_text(textwrap.dedent(source), "utf-8")
    source, names = bundle(["demo.main.result"], [], package=Path("demo").absolute()), {}
    text = "\n".join([*sorted(source.imports, reverse=True), source.code])
    exec(text, names)
    return text, names["result"]()


def test_equal_names_of_two_modules_stay_apart():
    text, result = joined(
        first="""
            from statistics import mean
            LIMIT = 1
            def _helper():
                return mean([LIMIT, 3])
            def one():
                return _helper(), max(1, 2)
        """,
        second="""
            import functools
            LIMIT = 20
            def max(*values):
                return "ours"
            def mean():
                return f"é {LIMIT}"
            @functools.cache
            def _helper(LIMIT=LIMIT + 1):
                return LIMIT
            class Two:
                LIMIT = 22
                other = LIMIT
                def values(self):
                    local = [LIMIT for LIMIT in range(LIMIT // 10)]
                    return LIMIT, self.LIMIT, self.other, _helper(), _helper(LIMIT=5), local, mean(), max()
        """,
        main="""
            from demo.first import one
            from demo.second import (
                Two as Second,
            )
            def result():
                return one(), Second().values()
        """,
    )
    assert result == ((2, 2), (20, 22, 22, 21, 5, [0, 1], "é 20", "ours"))
    assert "LIMIT_SECOND = 20" in text


def test_only_what_is_used_is_copied_with_its_comments():
    text, result = joined(
        __init__="from demo.parts import TABLE",
        parts="""
            '''Parts.'''
            import os.path
            import absent_library
            # above
            TABLE = {}  # beside
            for key in "ab":
                TABLE[key] = os.path.basename(f"x/{key}")
            def unused():
                return absent_library
        """,
        late="VALUE = 7",
        main="""
            from demo import TABLE
            def result():
                from demo.late import VALUE as seven
                return TABLE, seven
        """,
    )
    assert result == ({"a": "a", "b": "b"}, 7)
    assert "# demo/parts.py\n# Parts.\n" in text
    assert "# above\nTABLE = {}  # beside\n" in text
    assert "absent_library" not in text


def test_a_library_that_kaggle_lacks_is_never_imported():
    with pytest.raises(ImportError, match="Kaggle has no pytest"):
        joined(main="def result():\n    import pytest\n    return pytest")


@pytest.mark.parametrize(
    ("main", "complaint"),
    [
        ("import pytest\ndef result():\n    return pytest", "Kaggle has no pytest"),
        ("from demo import other\ndef result():\n    return other.VALUE", "Import names, not modules"),
        ("from .other import VALUE\ndef result():\n    return VALUE", "line 1"),
        ("def result():\n    return __file__", "line 2"),
        ("from demo.other import VALUE as v\ndef result(VALUE=0):\n    return v", "must become `VALUE`"),
    ],
)
def test_what_cannot_be_joined_faithfully_is_refused(main, complaint):
    with pytest.raises(BundlingError, match=complaint):
        joined(__init__="", other="VALUE = 1", main=main)
