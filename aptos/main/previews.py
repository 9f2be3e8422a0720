"""`preview`: photographs, their crops, and augmented batches as the network sees them."""

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from aptos.base.config import Config
from aptos.base.config_files import ConfigLike, Overrides
from aptos.base.outputs import PLOT_FILE, check_outputs
from aptos.data_loader.augmentation import augment
from aptos.data_loader.lesions import cut_lesions, read_outlined
from aptos.data_loader.mixup import Mixup, blend
from aptos.data_loader.painting import paint
from aptos.data_loader.sources import refuse_data, scan_sources
from aptos.images.crops import CROPS, crop_photograph, crop_retina, is_cropped
from aptos.images.degrading import degrade, retina_to_degrade
from aptos.images.photographs import ImageFolder, Photograph
from aptos.reporting.contact_sheet import contact_sheet, save_figure
from aptos.trainer.config_loading import load_config
from aptos.trainer.fine_tuning import chosen_normalization
from aptos.trainer.recipe import Recipe
from aptos.utils.files import PathLike

AUGMENTED_ROWS = 3


def _candidates(config: Config, images: PathLike | None) -> pd.DataFrame:
    if images is None:
        rows, bad_rows, missing = scan_sources(config.data)
        refuse_data(bad_rows + missing)
        return rows.assign(
            caption=[f"{name[:24]}\ngrade {grade}" for name, grade in rows[["id_code", "diagnosis"]].to_numpy()]
        )
    folder = ImageFolder(images)
    paths = [folder.find(name) for name in folder.ids]
    return pd.DataFrame({"caption": [name[:24] for name in folder.ids], "path": paths, "cropped": None, "diagnosis": 0})


def preview(
    config: ConfigLike,
    out: PathLike | None = None,
    *,
    number: int = 8,
    images: PathLike | None = None,
    overrides: Overrides = (),
) -> Figure:
    """Draw `number` photographs of the config's data, of every grade; or of the folder `images`. No cache is needed."""
    settings = load_config(config, overrides)
    rows, rng = _candidates(settings, images), np.random.default_rng(settings.seed)
    check_outputs([out], rows["path"], PLOT_FILE)
    shuffled = rows.sample(frac=1, random_state=rng)
    chosen = shuffled.groupby("diagnosis").cumcount().sort_values(kind="stable").index[:number].tolist()
    chosen.sort(key=lambda row: rows["diagnosis"][row])

    def crop(row: int, degraded: float = 0) -> np.ndarray:
        photograph, crop_spec, cropped = Photograph(rows["path"][row]), settings.data.crop_spec, rows["cropped"][row]
        if degraded and rng.random() < degraded and not is_cropped(photograph.path, cropped):
            return crop_retina(degrade(retina_to_degrade(photograph, crop_spec), rng), crop_spec)
        return crop_photograph(photograph, crop_spec, cropped=cropped)

    sheet = {
        "photograph": [Photograph(rows["path"][row]).pixels(200) for row in chosen],
        f"crop: {settings.data.crop}": [crop(row) for row in chosen],
    }
    background = CROPS[settings.data.crop].background / 255
    fill = torch.tensor(chosen_normalization(settings).mean).view(1, 3, 1, 1)
    lesions = cut_lesions(read_outlined(settings, finding=False))
    mixup = (
        Mixup(rows["diagnosis"].to_numpy(), settings.data.scale.size, settings.training.mixup)
        if settings.training.mixup
        else None
    )
    for line in range(1, AUGMENTED_ROWS + 1):
        partners, weights = mixup.draw(chosen, rng) if mixup else ([], None)
        crops = np.stack([crop(row, settings.augmentation.degrade) for row in chosen + partners])
        if share := settings.augmentation.lesions:
            crops, _ = paint(crops, rows["diagnosis"].to_numpy()[chosen + partners], share, rng, lesions)
        batch = torch.from_numpy(crops).permute(0, 3, 1, 2) / 255
        batch = augment(batch, settings.augmentation, rng, background, fill, Recipe.of(settings).transforms)
        if weights is not None:
            batch = blend(batch, torch.tensor(weights).float())
        sheet[f"augmented {line}"] = list(batch.permute(0, 2, 3, 1).clamp(0, 1).numpy())

    figure = contact_sheet(sheet, rows["caption"][chosen].tolist())
    if out is not None:
        save_figure(figure, out)
    return figure
