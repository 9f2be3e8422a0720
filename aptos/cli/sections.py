"""The help of a long command: its usual options first, and the others by purpose."""

import click

LONG = 12  # options
# By the options' names in Python. Any other option is a usual one.
SECTIONS = {
    "How a score is made": ("tta", "img_size", "cut_points", "fellow_eye"),
    "Photographs that cannot be graded": ("on_error", "fallback_grade", "quality_model", "poor_grade"),
    "Adapting without labels": ("adapt", "come", "adapt_set", "seed"),
    "Another grade scale": ("grades", "referable"),
    "An unusual table": ("id_column", "grade_column", "ungradable", "group_column", "eye_column", "encoding", "sheet"),
    "Another competition": ("competition", "ids_file", "images_folder"),
    "Device and speed": ("device", "batch_size", "precision", "runtime"),
    "Models and commands of 2019": ("crop", "cropped", "config", "model_checkpoint", "overrides"),
}


def format_sections(command: click.Command, context: click.Context, formatter: click.HelpFormatter) -> None:
    """In place of the command's `format_options`."""
    titles = {name: title for title, names in SECTIONS.items() for name in names}
    sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Options", *SECTIONS)}
    for option in command.get_params(context):
        if record := option.get_help_record(context):
            sections["Options" if option.required else titles.get(str(option.name), "Options")].append(record)
    for title, records in sections.items():
        if records:
            with formatter.section(title):
                formatter.write_dl(records)
