"""Commands for Kaggle: download, flatten, upload and submit."""

from pathlib import Path
from typing import Any

import click

from aptos.cli.options import PATH, choice

_owner_option = click.option("--owner", metavar="USER", help="Your Kaggle user name.  [default: the client's]")


@click.command()
@click.argument("sets", type=choice("2019", "2015-train", "2015-test", "2015", "all"), nargs=-1, metavar="[SET]...")
@click.option("-o", "--out", type=PATH, metavar="DIR", default="data/raw", show_default=True, help="Where to unpack.")
@click.option("--keep-archives", is_flag=True, help="Leave the zip files in DIR/.downloads.")
@click.option("--overwrite", is_flag=True, help="Replace files there that differ from the download's.")
@click.option(
    "--space-estimate/--no-space-estimate",
    "estimate_space",
    default=True,
    help="Whether to refuse at once if the estimated sizes do not fit the disk.",
)
def download(sets: tuple[str, ...], out: Path, **options: Any) -> None:
    """Fetch and unpack Kaggle's photographs, where the files in experiments/ expect them.

    SET is 2019 (the default), 2015-train, 2015-test, 2015 (both) or all. After an interruption, run it again.
    """
    from aptos import main

    main.download(sets or ("2019",), out, **options)


@click.command()
@click.argument("folder", type=PATH, required=False, metavar="[DIR]")
@_owner_option
@click.option("-r", "--run-directory", "run", type=PATH, help="As in 2019: upload this run's config and checkpoints.")
@click.option("-e", "--epochs", type=int, multiple=True, help="With -r: an epoch to upload. Repeatable.")
@click.option("--name", metavar="SLUG", help="With -r: the dataset's name.  [default: after the run's folder]")
def upload(folder: Path | None, owner: str | None, run: Path | None, epochs: tuple[int, ...], name: str | None) -> None:
    """Upload weights as your private dataset, or as its next version.

    DIR is a folder that `flatten` wrote. Prints OWNER/NAME once Kaggle has the dataset ready.
    """
    if bool(folder) == bool(run) or (folder and (epochs or name)):
        raise click.UsageError("Give either a DIR that `aptos flatten` wrote, or, as in 2019, -r RUN (and -e, --name).")
    from aptos import main

    if run:
        click.echo(main.upload_run(run, epochs, owner=owner, name=name))
    else:
        assert folder is not None
        click.echo(main.upload(folder, owner=owner))


COMMANDS = (download, upload)
