"""Reading tables of frequency and loss, and converting their units."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io

import insonify
from insonify.modalities.bubble_spectrum.preprocessing import load_spectrum
from insonify.modalities.option_parsing import parse_options
from insonify.modalities.options import PreprocessingOptions
from insonify.modalities.preprocessing import preprocess_measurement
from insonify.simulation.catalog import resolve_problem

BUBBLES = resolve_problem("bubbles").description
FREQUENCIES = np.array([2000, 500, 4000, 315, 1000, 6300, 1250, 3150.0])
LOSS = np.array([0.8, 0.4, 0.6, -0.02, 1.2, 0.1, 1.1, 0.7])
SORT_ORDER = FREQUENCIES.argsort()
GRID = np.array(BUBBLES.cloud.frequencies)
GRID_LOSS = np.random.default_rng(0).normal(1, 0.3, len(GRID)).round(4)


def format_table(header, *columns, separator=","):
    rows = (separator.join(f"{value:.10g}" for value in row) for row in zip(*columns, strict=True))
    return "\n".join([header, *rows]).strip() + "\n"


def load_table(tmp_path, content, variable="", **options):
    (tmp_path / "t.csv").write_text(content, encoding="utf-8")
    return load_spectrum(
        f"{tmp_path}/t.csv{variable}", BUBBLES.cloud, parse_options(options, BUBBLES)
    )


def assert_matches_table(spectrum):
    assert spectrum.frequencies == pytest.approx(FREQUENCIES[SORT_ORDER])
    assert spectrum.attenuation == pytest.approx(LOSS[SORT_ORDER], rel=1e-4)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (format_table("frequency (Hz),attenuation (dB/m)", FREQUENCIES, LOSS), {}),
        (format_table("f [kHz],IL [dB]", FREQUENCIES / 1e3, -LOSS / 2), {"path_length": 0.5}),
        (format_table("freq_khz,insertion_loss", FREQUENCIES / 1e3, LOSS * 2), {"path_length": 2}),
        (format_table("alpha_dB_per_cm,freq_MHz", LOSS / 100, FREQUENCIES / 1e6), {}),
        (format_table("freqKHz,attenuation_dB_m", FREQUENCIES / 1e3, LOSS), {}),
        (format_table("f / Hz,alpha / Np m^-1", FREQUENCIES, LOSS / 8.68589), {}),
        (format_table("f,loss (dB/10 m)", FREQUENCIES / 1e3, LOSS * 10), {}),
        (format_table("omega (rad/s),loss (dB/km)", 2 * np.pi * FREQUENCIES, LOSS * 1e3), {}),
        (
            format_table(
                "Frequenz;Dämpfung\nkHz;dB/m", FREQUENCIES / 1e3, LOSS, separator=";"
            ).replace(".", ","),
            {},
        ),
        (
            format_table(
                "Tank 3\nFrequency kHz Attenuation dB/m", FREQUENCIES / 1e3, LOSS, separator="  "
            ),
            {},
        ),
        (format_table("# frequency (Hz)\tloss (dB/m)", FREQUENCIES, LOSS, separator="\t"), {}),
        (
            format_table("# Tank 3, 10 m deep\nf (Hz),loss (dB)", FREQUENCIES, 2 * LOSS),
            {"path_length": 2},
        ),
        (
            format_table("Tank 3, depth 10 m\nf (Hz),loss (dB)", FREQUENCIES, 2 * LOSS),
            {"path_length": 2},
        ),
        (format_table(",f (Hz),loss (dB/m),std (dB/m)", range(8), FREQUENCIES, LOSS, LOSS / 9), {}),
        (
            format_table(
                "f (Hz),loss (dB),path (cm)",
                FREQUENCIES,
                LOSS * FREQUENCIES / 1e4,
                FREQUENCIES / 100,
            ),
            {},
        ),
        (format_table("f (Hz),IL over 50 cm (dB)", FREQUENCIES, LOSS / 2), {}),
        (format_table("Attenuation (dB/m) vs frequency (kHz)", FREQUENCIES / 1e3, LOSS), {}),
        (format_table("", FREQUENCIES / 1e3, LOSS), {"attenuation_unit": "dB/m"}),
        (
            format_table("", FREQUENCIES / 1e3, 3 * LOSS),
            {"frequency_unit": "khz", "path_length": 3},
        ),
        (format_table("f (Hz),dB/m", [0, *FREQUENCIES, 500, 700], [9, *LOSS, 0.4, np.nan]), {}),
        (
            "f (Hz),"
            + format_table("", *FREQUENCIES[:, None])
            + "loss (dB/m),"
            + format_table("", *LOSS[:, None]),
            {},
        ),
    ],
)
def test_table_layouts_and_units_give_same_spectrum(tmp_path, content, options):
    assert_matches_table(load_table(tmp_path, content, **options))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (format_table("f (Hz),attenuation", FREQUENCIES, LOSS), {}, "--attenuation-unit"),
        (format_table("f (Hz),IL (dB)", FREQUENCIES, LOSS), {}, "--path-length"),
        (
            format_table("f (Hz),IL over 2 m (dB)", FREQUENCIES, LOSS),
            {"path_length": 1},
            "another path",
        ),
        (
            format_table("f (Hz),dB,path (cm)", FREQUENCIES, LOSS, FREQUENCIES),
            {"path_length": 1},
            "another path",
        ),
        (format_table("f (Hz),loss dB/(cm MHz)", FREQUENCIES, LOSS), {}, "not one that is read"),
        (format_table("f (Hz),loss (10^-3 dB/m)", FREQUENCIES, LOSS), {}, "not one that is read"),
        (
            format_table("f (Hz),SPL (dB re 1 uPa)", FREQUENCIES, LOSS),
            {"path_length": 1},
            "not one that is read",
        ),
        (
            format_table("f (Hz),transmission", FREQUENCIES, LOSS),
            {"path_length": 1},
            "no unit that is read",
        ),
        (
            format_table("period (ms),loss (dB/m)", FREQUENCIES / 1e3, LOSS),
            {},
            "FILE:FREQUENCY,LOSS",
        ),
        (
            format_table("Attenuation spectrum, tank 3", FREQUENCIES, LOSS),
            {"path_length": 1},
            "FILE:FREQUENCY",
        ),
        (
            format_table("Loss in dB at each frequency", FREQUENCIES, LOSS),
            {"path_length": 1},
            "FILE:FREQUENCY",
        ),
        (
            format_table("f,two-phase loss (dB/m),water (dB/m)", FREQUENCIES, LOSS, LOSS),
            {},
            "FILE:COLUMN",
        ),
        (format_table("", range(1, 9), LOSS, LOSS), {"path_length": 1}, "FILE:COLUMN"),
        (format_table("f (Hz),loss (dB/m)", FREQUENCIES, [-999, *LOSS[1:] + 1]), {}, "filler"),
        (format_table("f,loss (dB/m)", FREQUENCIES, LOSS) + "1.6k,1\n2k,1", {}, "plain numbers"),
        (format_table("insertion loss", GRID_LOSS), {}, "--path-length"),
        (
            format_table("f (Hz),loss (%)", FREQUENCIES, LOSS),
            {"path_length": 1},
            "no unit that is read",
        ),
        (format_table("f (Hz),loss (dB/cm/MHz)", FREQUENCIES, LOSS), {}, "not one that is read"),
        (
            format_table("f (Hz),loss (dB/m)", FREQUENCIES, LOSS),
            {"path_length": 2},
            "per length already",
        ),
        (
            format_table("f (Hz),loss (dB/m)", FREQUENCIES, LOSS),
            {"frequency_unit": "kHz"},
            "header says",
        ),
        (format_table("f,loss (dB/m)", FREQUENCIES * 100, LOSS), {}, "--frequency-unit"),
        (format_table("f (Hz),loss (dB/m)", FREQUENCIES, LOSS - 0.6), {}, "--loss-sign"),
        (format_table("f (Hz),A (dB/m),B (dB/m)", FREQUENCIES, LOSS, LOSS), {}, "FILE:COLUMN"),
        (format_table("loss (dB/m)", LOSS), {}, "no frequencies"),
    ],
)
def test_ambiguous_table_is_rejected_with_advice(tmp_path, content, options, message):
    with pytest.raises(insonify.InputError, match=message):
        load_table(tmp_path, content, **options)


def test_columns_and_variables_can_be_named(tmp_path):
    assert_matches_table(
        load_table(tmp_path, format_table("f,A (dB/m),B (dB/m)", FREQUENCIES, 2 * LOSS, LOSS), ":B")
    )
    scipy.io.savemat(
        tmp_path / "t.mat", {"freq_kHz": FREQUENCIES / 1e3, "IL_dB": LOSS, "depth": 10}
    )
    np.savez(tmp_path / "t.npz", a=FREQUENCIES, loss_1=LOSS, loss_2=LOSS**2)
    pair = np.stack([FREQUENCIES, LOSS])
    for source in (
        tmp_path / "t.mat",
        f"{tmp_path}/t.npz:a,loss_1",
        pair,
        pair.T,
        (FREQUENCIES, LOSS),
        {"IL": LOSS, "f (Hz)": FREQUENCIES},
    ):
        assert_matches_table(
            load_spectrum(source, BUBBLES.cloud, PreprocessingOptions(path_length=1))
        )


@pytest.mark.parametrize(
    "content",
    [
        format_table("", GRID_LOSS),
        format_table("", GRID_LOSS).replace(".", ","),
        format_table("", *GRID_LOSS[:, None]),
        format_table(",attenuation", range(len(GRID_LOSS)), GRID_LOSS),
        format_table("loss (dB/cm)", -GRID_LOSS / 100),
        format_table("f (kHz),loss (dB/m)", GRID[::-1] / 1e3, GRID_LOSS[::-1]),
    ],
)
def test_values_on_model_grid_need_no_frequencies(tmp_path, content):
    assert load_table(tmp_path, content).bin_to_grid(BUBBLES.cloud).attenuation == pytest.approx(
        GRID_LOSS
    )


def test_two_spectra_are_read_as_batch():
    batch = np.stack([GRID_LOSS, GRID_LOSS[::-1]])
    assert preprocess_measurement(batch, BUBBLES, PreprocessingOptions()).values == pytest.approx(
        batch
    )


def test_rows_are_binned_and_out_of_band_rows_reported():
    table = [[100, 1], [996, 2], [1003, 4], [8004, 5], [8006, 6]]
    options = PreprocessingOptions(attenuation_unit="dB/m", frequency_unit="Hz")
    y, _, note, *_ = preprocess_measurement(table, BUBBLES, options)
    assert dict(zip(GRID[y > 0], y[y > 0], strict=True)) == {1000: 3, 8000: 5}
    assert "Left out 2 outside" in note


@pytest.mark.parametrize(
    "settings", [{}, {"frequencies": FREQUENCIES.tolist()}, {"frequency_count": 20}]
)
def test_invert_recovers_resonant_void_fraction_on_any_grid(settings):
    cloud = BUBBLES.cloud
    params = {"components": [{"shape": "power-law", "exponent": 3.5, "void_fraction": 1e-6}]}
    case = insonify.simulate(
        "bubbles", params=params, settings={"frequencies": FREQUENCIES.tolist()}
    )
    frequencies = FREQUENCIES[SORT_ORDER][1:]
    table = {"f (Hz)": frequencies, "dB/m": case.y_clean[1:]}
    inversion = insonify.invert("bubbles", table, method="convex", settings=settings)
    expected = case.x * cloud.is_resonant_between(frequencies[0], frequencies[-1]) @ cloud.volumes
    assert inversion.void_fraction.value == pytest.approx(expected, rel=0.1)
    assert not inversion.warning


def test_invert_warns_of_resonances_outside_radius_range():
    table = {"f (kHz)": [5, 7, 10, 20, 50, 100], "dB/m": [0.1, 0.2, 0.5, 2, 5, 3]}
    assert "unexplained" in insonify.invert("bubbles", table, method="convex", warn=False).warning


def test_example_table_is_read():
    example = Path(__file__).parents[3] / "examples/tank.csv"
    options = PreprocessingOptions(path_length=0.5)
    assert load_spectrum(example, BUBBLES.cloud, options).attenuation.max() == 0.556
