"""`export`: a MODEL as one ONNX file, which is written only if it agrees with torch."""

import logging
from collections.abc import Sequence
from pathlib import Path

from aptos.base.outputs import EXPORT_FILE, check_absent, check_outputs
from aptos.base.preprocessing import CropName
from aptos.inference.exported.checking import checked_export
from aptos.inference.predictor import load
from aptos.inference.stream import Images
from aptos.model.onnx_file import is_exported, require_onnx
from aptos.utils.errors import AptosError, pluralize
from aptos.utils.files import PathLike, atomic_file

logger = logging.getLogger(__name__)


def export(
    model: PathLike,
    out: PathLike,
    *,
    int8: Images | None = None,
    crop: CropName | None = None,
    img_size: int | Sequence[int] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write `out`, a MODEL for ONNX Runtime. `int8` names photographs to quantise it with."""
    out = Path(out)
    require_onnx(out)
    check_outputs([out], [model], EXPORT_FILE)
    check_absent(out, overwrite)
    if is_exported(Path(model)):
        raise AptosError(f"{model} is exported already. Name the run, ensemble or model file that it came from.")
    source = load(model, device="cpu", crop=crop, img_size=img_size, runtime="torch")
    content, outcome = checked_export(source, int8, model)
    with atomic_file(out) as file:
        size = file.write(content)
    logger.info(f"Wrote {pluralize(len(source.members), 'network')} to {out} ({size / 1e6:.1f} MB). {outcome}")
    return out
