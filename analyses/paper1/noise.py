"""Sections 4.1 and 4.2: what the noise looks like. Figures 2 to 4, from the stored images alone."""

from collections.abc import Callable

import numpy as np
import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, for_each_attack
from sweep.analyses.paper1 import published, spectra
from sweep.analyses.paper1.drawing import curves, summarised
from sweep.analyses.paper1.evidence import EXAMPLE_RULE, SPREAD, Evidence, examples, named
from sweep.analyses.pictures import Picture, pictures

_MOST_IMAGES = 500
_LAGS_SHOWN = 16
Profiles = list[tuple[dict, spectra.NoiseProfile]]


def findings(evidence: Evidence) -> Findings:
    common = evidence.convenient
    is_paired = set(common["series"]) == set(evidence.runs.filter("success")["series"])
    runs = common if is_paired else evidence.runs.filter("success")
    runs = runs.filter(pl.int_range(pl.len()).over("series") < _MOST_IMAGES)
    profiles = [
        (run, spectra.profile(after.astype(np.int16) - before)) for run, before, after in evidence.image_pairs(runs)
    ]
    profiles.sort(key=lambda each: evidence.series.index(each[0]["series"]))
    table = _numbers(profiles)
    yield from _claims(table)
    if runs.is_empty():
        yield Missing(
            "Figures 2 to 4: the noise and its spectrum",
            "They need a success: raise `eps` or a budget, or lower `tau`.",
        )
        return

    basis = f"up to {_MOST_IMAGES} successes an attack" + (", where every attack succeeded" if is_paired else "")
    caption = (
        f"Means over {basis}. Low-frequency power is below {spectra.LOW_FREQUENCY} cycles per pixel, and is 1 for "
        "white noise. Neighbour correlation is at a horizontal lag of one pixel, and is 0 for white noise."
    )
    paper = pl.col("method").replace_strict(published.UNCHANGED, default=None, return_dtype=pl.Float64)
    yield Exhibit(
        "noise_numbers",
        "Figures 2 to 4, in numbers",
        caption,
        table.with_columns(paper_unchanged_rate=paper).drop("method"),
    )

    (example,) = examples(runs)
    shown = sorted(evidence.image_pairs(example), key=lambda each: evidence.series.index(each[0]["series"]))
    planes = [
        (run["series"], before[..., 0].astype(float), after[..., 0].astype(float)) for run, before, after in shown
    ]
    about = f"The first channel. {named(example)} {EXAMPLE_RULE}"

    def mean(name: str, title: str, quantity: str, x_label: str, line: Callable) -> Exhibit:
        points = [
            pl.DataFrame(dict(zip(("x", "value"), line(run, each), strict=True))).with_columns(
                series=pl.lit(run["series"])
            )
            for run, each in profiles
        ]
        table = summarised(pl.concat(points).with_columns(quantity=pl.lit(quantity), panel=pl.lit("")))
        return Exhibit(name, title, f"All channels. {SPREAD}", table, curves(table, evidence.series, x_label))

    maps = [_noise_map(after - before, series) for series, before, after in planes]
    figure = pictures(_in_rows(maps))
    yield Exhibit("figure_2", "Figure 2. The noise", about, figure=figure)
    yield _histograms(evidence, profiles, planes, about)
    figure = pictures([_spectra(before, after) for _, before, after in planes], [each[0] for each in planes])
    yield Exhibit("figure_3", "Figure 3. Its spectrum", f"Low frequencies are in the centre. {about}", figure=figure)
    yield mean(
        "figure_3_mean",
        "Figure 3, as a radial spectrum over all images",
        "Power (white noise = 1)",
        "Frequency (cycles per pixel)",
        lambda _, each: (each.frequencies, each.power),
    )
    figure = pictures(_in_rows([_autocorrelation(after - before, series) for series, before, after in planes]))
    yield Exhibit(
        "figure_4",
        "Figure 4. Its autocorrelation",
        f"Near lag 0, where all of the structure is. {about}",
        figure=figure,
    )
    yield mean(
        "figure_4_mean",
        "Figure 4, over all images",
        "Autocorrelation",
        "Horizontal lag (pixels)",
        lambda _, each: (np.arange(len(each.correlation)), each.correlation),
    )


def _numbers(profiles: Profiles) -> pl.DataFrame:
    columns = {"series": pl.String, "method": pl.String} | dict.fromkeys(("unchanged", "low", "neighbour"), pl.Float64)
    rows = [
        (run["series"], run["method"], each.unchanged, each.low_power, each.correlation[:2][-1])
        for run, each in profiles
    ]
    return (
        pl.DataFrame(rows, columns, orient="row")
        .fill_nan(None)
        .group_by("series", "method", maintain_order=True)
        .agg(
            images=pl.len(),
            unchanged_rate=pl.mean("unchanged"),
            low_frequency_power=pl.mean("low"),
            low_frequency_power_sd=pl.std("low"),
            neighbour_correlation=pl.mean("neighbour"),
            neighbour_correlation_sd=pl.std("neighbour"),
        )
    )


def _claims(table: pl.DataFrame) -> Findings:
    ea, bim, unchanged, low = (
        table.filter(method="ea"),
        table.filter(method="bim"),
        pl.col("unchanged_rate"),
        pl.col("low_frequency_power"),
    )
    share, power = "{unchanged_rate:.1%}", "low-frequency power {low_frequency_power:.2f}"
    yield from for_each_attack(
        "The EA leaves about a tenth (5 to 15%) of the values unchanged",
        "9.3%",
        ea,
        unchanged.is_between(0.05, 0.15),
        share,
    )
    yield from for_each_attack("BIM changes every value (all but 2%)", "all", bim, unchanged < 0.02, share)
    yield from for_each_attack(
        "The EA's noise is white (low-frequency power from 0.8 to 1.25)", "by eye", ea, low.is_between(0.8, 1.25), power
    )
    yield from for_each_attack(
        "BIM's noise leans to low frequencies (that power above 1.25)", "by eye", bim, low > 1.25, power
    )


def _histograms(evidence: Evidence, profiles: Profiles, planes: list, about: str) -> Exhibit:
    """A level that an image lacks counts as a share of 0."""
    points = []
    for series in dict.fromkeys(run["series"] for run, _ in profiles):
        own = [each for run, each in profiles if run["series"] == series]
        reach = max(np.abs(each.levels).max() for each in own)
        shares = {"Over all images": [np.bincount(each.levels + reach, each.shares, 2 * reach + 1) for each in own]}
        shares["The example"] = [
            np.bincount((after - before + reach).astype(int).ravel(), minlength=2 * reach + 1) / after.size
            for name, before, after in planes
            if name == series
        ]
        for panel, rows in reversed(shares.items()):
            if rows:
                frame = pl.DataFrame({"x": np.tile(np.arange(-reach, reach + 1), len(rows)), "value": np.ravel(rows)})
                points.append(frame.with_columns(series=pl.lit(series), panel=pl.lit(panel)))
    table = summarised(pl.concat(points).with_columns(quantity=pl.lit("Share of the values")))
    figure = curves(table, evidence.series, "Noise (8-bit levels)")
    return Exhibit(
        "figure_2_histograms", "Figure 2, as histograms", f"Left: {about} Right: all channels. {SPREAD}", table, figure
    )


def _in_rows(shown: list[Picture]) -> list[list[Picture]]:
    return [shown[start : start + 3] for start in range(0, len(shown), 3)]


def _diverging(values: np.ndarray, share: float = 1.0) -> dict:
    reach = max(float(np.quantile(np.abs(values), share)), 1e-9)
    return {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}


def _noise_map(noise: np.ndarray, series: str) -> Picture:
    return Picture(noise, series, "Noise (8-bit levels)", "Pixel", _diverging(noise))


def _spectra(before: np.ndarray, after: np.ndarray) -> list[Picture]:
    of_noise, change = (
        spectra.log_magnitude(after - before),
        spectra.log_magnitude(after) - spectra.log_magnitude(before),
    )
    axes, low = {"extent": (-0.5, 0.5, 0.5, -0.5)}, float(np.quantile(of_noise, 0.02))
    return [
        Picture(of_noise, "magn(diff)", "20 ln |DFT|", "Cycles per pixel", {"cmap": "viridis", "vmin": low, **axes}),
        Picture(change, "diff(magn)", "Change in 20 ln |DFT|", "Cycles per pixel", _diverging(change, 0.99) | axes),
    ]


def _autocorrelation(noise: np.ndarray, series: str) -> Picture:
    values, (y, x) = spectra.autocorrelation(noise), ((side - 1) // 2 for side in noise.shape)
    reach = min(_LAGS_SHOWN, y, x)
    near = values[y - reach : y + reach + 1, x - reach : x + reach + 1] / max(values[y, x], 1e-12)
    options = {"cmap": "RdBu_r", "vmin": -0.25, "vmax": 0.25, "extent": np.array([-1, 1, 1, -1]) * (reach + 0.5)}
    return Picture(near, series, "Correlation, cut at ±0.25", "Lag (pixels)", options)
