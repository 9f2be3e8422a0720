"""How often the hottest point of a heat map lies at a lesion that graders outlined, and how often a random point does.

OUTLINES has `images`, and `masks/ID.png` in which lesions are not 0. The model must not have seen these photographs.
"""

from pathlib import Path

import click
import cv2
import numpy as np
import pandas as pd

import aptos
from aptos.images.photographs import ImageFolder
from aptos.images.retina import locate, retina_mask
from aptos.inference.heat_maps import heat_map

REACH = 0.02  # of the retina's width


@click.command(help=__doc__)
@click.argument("model")
@click.argument("outlines", type=click.Path(exists=True, path_type=Path))
def main(model: str, outlines: Path) -> None:
    predictor, folder, rows = aptos.load(model), ImageFolder(outlines / "images"), []
    for id_code in folder.ids:
        photograph = folder.open(id_code)
        image, box = locate(photograph, max(photograph.size))
        healthy = cv2.imread(str(outlines / "masks" / f"{id_code}.png"), cv2.IMREAD_GRAYSCALE)[box] == 0
        distance = cv2.distanceTransform(healthy.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        near = distance <= REACH * healthy.shape[1]
        heat = cv2.resize(heat_map(predictor, photograph), near.shape[::-1])
        hit = heat.any() and near.flat[heat.argmax()]
        rows.append({"hottest point": float(hit), "random point": near[retina_mask(image[box]) > 0].mean()})
    table = pd.DataFrame(rows)
    for name, part in {"1st, 3rd, ...": table[::2], "2nd, 4th, ...": table[1::2], "All": table}.items():
        click.echo(
            f"{name:15}n = {len(part)}, " + ", ".join(f"{key} {value:.0%}" for key, value in part.mean().items())
        )


if __name__ == "__main__":
    main()
