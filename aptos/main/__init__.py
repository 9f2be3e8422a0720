"""What each command does, callable from a notebook.

A function's module is imported when it is first asked for, so that `evaluate` and `audit` do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aptos.inference.predictor import load as load
    from aptos.kaggle.download import download as download
    from aptos.kaggle.flatten import flatten as flatten
    from aptos.kaggle.legacy_flatten import flatten_to_text as flatten_to_text
    from aptos.kaggle.legacy_upload import upload_run as upload_run
    from aptos.kaggle.submit import submit as submit
    from aptos.kaggle.upload import upload as upload
    from aptos.main.comparison import compare as compare
    from aptos.main.configs import init as init
    from aptos.main.data_audit import audit as audit
    from aptos.main.demo_run import demo as demo
    from aptos.main.ensembles import ensemble_from_config as ensemble_from_config
    from aptos.main.ensembles import ensemble_from_runs as ensemble_from_runs
    from aptos.main.evaluation import evaluate as evaluate
    from aptos.main.explanation import explain as explain
    from aptos.main.legacy import score_training_set as score_training_set
    from aptos.main.onnx_export import export as export
    from aptos.main.prediction import calibrate as calibrate
    from aptos.main.prediction import predict as predict
    from aptos.main.prediction import pseudo_label as pseudo_label
    from aptos.main.previews import preview as preview
    from aptos.main.reports import report as report
    from aptos.main.run_table import runs as runs
    from aptos.main.sweeps import sweep as sweep
    from aptos.main.training import continue_run as continue_run
    from aptos.main.training import prepare as prepare
    from aptos.main.training import train as train
    from aptos.trainer.config_loading import load_config as load_config

_MODULES = {
    "audit": "aptos.main.data_audit",
    "calibrate": "aptos.main.prediction",
    "compare": "aptos.main.comparison",
    "continue_run": "aptos.main.training",
    "demo": "aptos.main.demo_run",
    "download": "aptos.kaggle.download",
    "ensemble_from_config": "aptos.main.ensembles",
    "ensemble_from_runs": "aptos.main.ensembles",
    "evaluate": "aptos.main.evaluation",
    "explain": "aptos.main.explanation",
    "export": "aptos.main.onnx_export",
    "flatten": "aptos.kaggle.flatten",
    "flatten_to_text": "aptos.kaggle.legacy_flatten",
    "init": "aptos.main.configs",
    "load": "aptos.inference.predictor",
    "load_config": "aptos.trainer.config_loading",
    "predict": "aptos.main.prediction",
    "prepare": "aptos.main.training",
    "preview": "aptos.main.previews",
    "pseudo_label": "aptos.main.prediction",
    "report": "aptos.main.reports",
    "runs": "aptos.main.run_table",
    "score_training_set": "aptos.main.legacy",
    "submit": "aptos.kaggle.submit",
    "sweep": "aptos.main.sweeps",
    "train": "aptos.main.training",
    "upload": "aptos.kaggle.upload",
    "upload_run": "aptos.kaggle.legacy_upload",
}


def __dir__() -> list[str]:
    return list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'aptos.main' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
