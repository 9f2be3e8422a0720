"""The command `aptos audit`."""

from pathlib import Path
from typing import Any

import click

from aptos.cli.options import PATH, column_options, grades_option


@click.command()
@click.option("--labels", type=PATH, help="The label file. Without it, every photograph in the folder is audited.")
@click.option("--images", type=PATH, metavar="DIR", required=True, help="The folder of the photographs.")
@click.option("--against", type=PATH, metavar="DIR", help="Also search this folder, such as the test set, for copies.")
@click.option("-o", "--out", type=PATH, metavar="OUT", required=True, help="The folder to write the findings to.")
@grades_option
@column_options
def audit(labels: Path | None, images: Path, out: Path, columns: dict[str, Any], **options: Any) -> None:
    """Find duplicates, shortcuts and poor photographs before training.

    A shortcut is a way to guess the grade without seeing the disease, such as from the camera's image size. The command
    writes OUT/duplicates.csv, OUT/audit.json and OUT/report.html. Its findings do not change the exit status.

    \b
    Example:
      aptos audit --labels data/raw/train.csv --images data/raw/train_images -o saved/audit
    """
    from aptos.base.columns import Columns
    from aptos.main.data_audit import audit as run_audit
    from aptos.reporting.audit_report import summarize

    findings = run_audit(labels, images, out, columns=Columns(**columns), **options)
    for line in summarize(findings):
        click.echo(f"{line.topic}: {line.text}")
        if line.advice:
            click.echo(f"  {line.advice}")
    click.echo(f"Report: {out / 'report.html'}")
