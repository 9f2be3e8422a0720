"""Joining modules into one, on small packages whose answers are known."""

import textwrap
from pathlib import Path

import pytest

from aptos.base.adaptation import METHOD_SETTINGS
from aptos.base.preprocessing import IMAGENET, CropSpec
from aptos.kaggle.bundler import BundlingError, Pruning, bundle
from aptos.kaggle.kernel.settings import KernelSettings
from aptos.kaggle.script import script_text
from aptos.model.description import ModelDescription


def joined(pruning=None, **modules):
    """The text for `result` of the module `main`, and what that returns."""
    Path("demo").mkdir()
    for name, source in modules.items():
        Path(f"demo/{name}.py").write_text(textwrap.dedent(source), "utf-8")
    source, names = bundle(["demo.main.result"], [], pruning=pruning, package=Path("demo").absolute()), {}
    text = "\n".join([*sorted(source.imports, reverse=True), source.code])
    exec(text, names)
    return text, names["result"]()


def test_pruning_drops_unused_methods_table_entries_and_modules():
    text, result = joined(
        Pruning({"SHAPES": ["square"]}, modules=["demo.extra"], methods=True),
        extra="VALUE = 1",
        shapes="""
            def square(x):
                return x * x
            def cube(x):
                return x**3
            SHAPES = {
                "square": square,
                # of three sides
                "cube": cube,
            }
            class Shape:
                'A shape.'
                def area(self):
                    return self.scaled(SHAPES["square"](3))

                def scaled(self, value):
                    return 2 * value

                @property
                def volume(self):
                    return cube(3)
        """,
        main="""
            from demo.shapes import Shape
            def result(more=False):
                if more:
                    from demo.extra import VALUE
                return Shape().area()
        """,
    )
    assert result == 18
    assert [word for word in ("cube", "volume", "three sides", "VALUE") if word in text] == []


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
                from demo.late import VALUE
                return TABLE, VALUE
        """,
    )
    assert result == ({"a": "a", "b": "b"}, 7)
    assert "# ==== demo/parts.py ====\n# Parts.\n" in text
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
        ("from demo.other import VALUE as v\ndef result(VALUE=0):\n    return v", "line 1"),
        ("from demo.other import get\nVALUE = 2\ndef result():\n    return get(), VALUE", "VALUE is"),
        ("def max():\n    return 1\ndef result():\n    return max()", "max is a reserved name"),
    ],
)
def test_what_cannot_be_joined_faithfully_is_refused(main, complaint):
    with pytest.raises(BundlingError, match=complaint):
        joined(__init__="", other="VALUE = 1\ndef get():\n    return VALUE", main=main)


def script_for(method=None):
    members = [ModelDescription(backbone="resnet18", crop_spec=CropSpec(crop="flat"), normalization=IMAGENET)]
    return script_text(KernelSettings(adapt=method and {"method": method}), members)


def test_a_plain_script_holds_only_what_it_needs():
    script = script_for()
    assert script.count("\n") < 3300
    for part in ("inference/adaptation", "read_export", "workbooks", "legacy_checkpoint", "def _ben(", "def predict("):
        assert part not in script


@pytest.mark.parametrize("method", METHOD_SETTINGS)
def test_an_adapting_script_holds_its_own_method_only(method):
    script = script_for(method)
    held = {name for name in ("memo", "tent", "eata", "sar", "auto") if f"adaptation/{name}.py" in script}
    assert held == {method} - {"vote", "bn"}
