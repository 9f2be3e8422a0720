"""The table of `aptos runs`, as text."""

from collections.abc import Sequence

import pandas as pd

from aptos.reporting.text import aligned, gain_text, with_interval


def runs_text(table: pd.DataFrame, settings: Sequence[str], baseline: int = 0) -> str:
    """Each run shows the `settings` in which it departs from the row `baseline`."""
    values = table[list(settings)].fillna("")
    usual = {key: str(values.loc[baseline, key]) for key in settings}
    paired = "gain" in table
    lines = [
        ["Run", "Folds", "n", "QWK (95%)", *["QWK gain (paired 95%)", "Verdict"] * paired, "Minutes", "Differs in"]
    ]
    for index, row in table.iterrows():
        own = values.loc[index]  # type: ignore[call-overload]
        lines.append(
            [
                row["run"],
                row["folds"] if row["finished"] else f"{row['folds']} unfinished".strip(),
                "-" if pd.isna(row["n"]) else f"{row['n']:,.0f}",
                "-" if pd.isna(row["qwk"]) else with_interval(row["qwk"], [row["qwk_low"], row["qwk_high"]]),
                *([gain_text(row), row.fillna("-")["verdict"]] if paired else []),
                f"{row['minutes']:.1f}",
                " ".join(f"{key}={own[key]}" for key in settings if own[key] not in ("", usual[key])),
            ]
        )
    notes = [f"{row['run']}: {row['notes']}" for _, row in table.dropna(subset="notes").iterrows() if row["notes"]]
    if table["n"].nunique() > 1 or table.loc[table["n"].notna(), "folds"].nunique() > 1:
        notes.append(
            "The runs held out different photographs." + " --against RUN compares like with like." * (not paired)
        )
    if others := " ".join(f"{key}={value}" for key, value in usual.items() if value):
        notes.insert(0, f"Otherwise: {others}")
    return "\n".join([*aligned(lines), *[""] * bool(notes), *notes])
