"""The docs agree with the code."""

import graphlib
import inspect
import pkgutil
import re
import runpy

import grimp
import pytest
from helpers import ROOT

import aptos.cli

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("name", ["config", "python"])
def test_a_reference_is_current(name):
    page = runpy.run_path(ROOT / f"docs/write_{name}_reference.py")["page"]()
    assert (ROOT / f"docs/{name}.md").read_text() == page, f"run: python docs/write_{name}_reference.py"
    assert "| None" not in page and "\nNone\n" not in page, "a setting or a function has no description"


def test_the_manual_uses_every_recipe_and_benchmark():
    manual = "".join(page.read_text() for page in PAGES)
    commands = [path for path in ROOT.glob("benchmarks/*.py") if "@click." in path.read_text()]
    assert [path.name for path in [*ROOT.glob("experiments/**/*.yml"), *commands] if path.name not in manual] == []


def test_a_long_help_has_every_option_once_and_the_usual_ones_first(cli):
    usual, _, others = (text := cli("predict", "--help").stdout).partition("How a score is made:")
    assert "  --scores" in usual and "  --come" in others.partition("Adapting without labels:")[2]
    for option in aptos.cli.cli.commands["predict"].params[2:]:
        assert len(re.findall(rf"^  {option.opts[0]}[ ,\n]", text, re.MULTILINE)) == 1, option.name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_name_real_files_commands_and_options(page):
    text = page.read_text()
    links = [link for link in re.findall(r"\]\(([^)#]+)", text) if not link.startswith("http")]
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert [name for name in re.findall(r"experiments/[\w/-]+\.yml", text) if not (ROOT / name).exists()] == []
    code = "\n".join(block or span for block, span in re.findall(r"```sh\n(.*?)```|`(aptos [^`]*)`", text, re.DOTALL))
    for command, rest in re.findall(r"^ *aptos ([a-z][a-z-]*)([^#\n]*)", code.replace("\\\n", ""), re.MULTILINE):
        options = {
            name for option in aptos.cli.cli.commands[command].params for name in option.opts + option.secondary_opts
        }
        assert set(re.findall(r" (--?[a-z][\w-]*)", rest)) <= options


# What the manual and the help of earlier releases show. Programs rely on these names.
DOCUMENTED = [
    *("AptosError", "__version__", "evaluate", "load", "train"),
    *(f"main.{name}" for name in ("audit", "calibrate", "compare", "continue_run", "demo", "download", "evaluate")),
    *(f"main.{name}" for name in ("ensemble_from_config", "ensemble_from_runs", "explain", "export", "flatten")),
    *(f"main.{name}" for name in ("flatten_to_text", "init", "load", "load_config", "predict", "prepare", "preview")),
    *(f"main.{name}" for name in ("pseudo_label", "report", "runs", "score_training_set", "submit", "sweep", "train")),
    *("main.upload", "main.upload_run", "utils.threads.shorten_spinning"),
    *(f"inference.adaptation.{name}" for name in ("adapt", "ModelInfo", "model_info")),
    *(f"plugins.{name}" for name in ("register", "Callback", "Loss", "Optimizer", "Schedule", "Transform", "scale_to")),
]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_documented_name_exists(name):
    found = pkgutil.resolve_name(f"aptos.{name}")
    assert callable(found) or name == "__version__"


def test_a_run_and_a_model_keep_their_documented_attributes(trained_run):
    model = aptos.load(trained_run)
    assert {"score", "target", "diagnosis"} <= set(trained_run.oof) and "qwk" in trained_run.metrics
    assert list(inspect.signature(model.predict).parameters)[:1] == ["images"] and model.calibration_report is None
    options = "ids tta adapt come on_error fallback_grade batch_size cropped per patients probabilities quality_model"
    assert {*options.split(), "poor_grade"} <= set(inspect.signature(model.predict).parameters)
    assert callable(model.calibrate) and len(model.cut_points) == 4 and model.referral_threshold <= model.cut_points[1]


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checking, count too."""
    graph = grimp.build_graph("aptos", cache_dir=None)
    # `aptos` itself only hands `aptos.main`'s names on, when they are asked for.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"aptos"}}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200
