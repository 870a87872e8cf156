"""Every format gives the same load or placement, however it was saved, and a bad file is refused with its cause."""

import json
import pickle
import re
import tracemalloc
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from safetensors.numpy import save_file

from sglang_ep import read_load
from sglang_ep.formats.faults import MOST_BYTES
from sglang_ep.formats.placement import read_placement
from sglang_ep.formats.writing import replacing

RNG = np.random.default_rng(0)
STEPS = RNG.multinomial(9000, RNG.dirichlet(np.ones(8)), (3, 5))
TOTALS = STEPS.sum(axis=0)
TITLES = [f"expert_{expert}" for expert in range(8)]
LABELLED = [[f"layer_{layer}", *row] for layer, row in enumerate(TOTALS)]
NUMBERED = [[layer, *row] for layer, row in enumerate(TOTALS)]
ENTRIES = [[layer, expert, count] for (layer, expert), count in np.ndenumerate(TOTALS)]


def csv(rows, separator=",", spell=str):
    return "".join(
        separator.join(spell(cell) if isinstance(cell, np.integer) else str(cell) for cell in row) + "\n"
        for row in rows
    )


def saved(path, content, encoding="utf-8"):
    if isinstance(content, (str, bytes)):
        path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
    elif path.suffix.lower() == ".pt":
        torch.save(content, path)
    elif path.suffix.lower() == ".npz":
        with path.open("wb") as file:
            np.savez_compressed(file, **content)
    elif path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, content)
    else:
        return saved(path, json.dumps(content, indent=1), encoding)
    return path


def cause(path, read=read_load):
    with pytest.raises(ValueError, match=re.escape(str(path))) as raised:
        read(path)
    assert "\n" not in str(raised.value)
    return str(raised.value).partition(": ")[2]


TABLES = {
    "bare": csv(TOTALS),
    "semicolons and decimal commas": csv(TOTALS, ";", "{},0".format),
    "tabs": csv([["layer", *TITLES], *LABELLED], "\t"),
    "spaces and exponents": csv(TOTALS, " ", "{:.18e}".format),
    "spaces, under a comment of as many words": "# made by our tool, do not edit\n" + csv(TOTALS, " "),
    "spaces and decimal commas": csv(LABELLED, " ", "{},00".format),
    "quoted thousands": csv(TOTALS, ",", '"{:,}"'.format),
    "a title, and empty rows": "Expert load, run 7\n\n"
    + csv([["layer", *TITLES], *NUMBERED]).replace("\n", "\n,,,\n\n"),
    "a title as wide as the sheet": "sep=;\nLoad;;;;;;;;\n" + csv([["Schicht", *TITLES], *NUMBERED], ";"),
    "a title and no header": "Recorded,2026\n" + csv(LABELLED),
    "pandas": csv([["", *range(8)], *NUMBERED]),
    "pandas' index, and titles with no numbers": csv([["", *"abcdefgh"], *NUMBERED]),
    "R": csv([TITLES, *NUMBERED]),
    "NumPy's comment": "# " + csv([["layer", *TITLES], *NUMBERED]),
    "units": csv([["layer", *TITLES], ["", *["routes"] * 8], *NUMBERED]),
    "totals and a footnote": csv(
        [
            ["layer", *TITLES, "Total"],
            *([*row, 27000] for row in LABELLED),
            ["Total", *TOTALS.sum(axis=0), 1],
            [],
            ["From node a"],
        ]
    ),
    "a margin": csv([["", "", *row] for row in [["layer", *TITLES], *LABELLED]]),
    "sorted otherwise": csv([row[::-1] for row in [["layer", *TITLES], *NUMBERED[::-1]]]),
    "a row for each expert": csv(
        [["expert", *(f"layer {n}" for n in range(5))], *([n, *row] for n, row in enumerate(TOTALS.T))]
    ),
    "a row for each count": csv([["layer_id", "expert_id", "tokens"], *ENTRIES[::-1]]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", TABLES)
def test_a_table_as_people_save_it(tmp_path, form):
    assert np.array_equal(read_load(saved(tmp_path / "load.csv", TABLES[form])), TOTALS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_text_in_any_encoding(tmp_path, encoding, newline):
    texts = {
        "A.CSV": "Charge mesurée\n" + csv(LABELLED),
        "B.JSON": json.dumps({"logical_count": TOTALS.tolist()}, indent=1),
    }
    for name, text in texts.items():
        assert np.array_equal(read_load(saved(tmp_path / name, text.replace("\n", newline), encoding)), TOTALS)


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        (csv([range(8), *TOTALS]), "taken for a header"),
        (csv(NUMBERED), "taken for the layers' numbers"),
        (csv([["layer", *TITLES, "note"], *([*row, "ok"] for row in NUMBERED)]), "'note' was left out"),
    ],
)
def test_what_is_assumed_is_said(tmp_path, text, doubt):
    with pytest.warns(UserWarning, match=doubt):
        assert np.array_equal(read_load(saved(tmp_path / "load.csv", text)), TOTALS)


FILES = {
    "sglang.pt": lambda counts: {"rank": 0, "logical_count": torch.tensor(counts).int(), "average": None},
    "ASCEND.PT": torch.tensor,
    "sglang.json": lambda counts: {"note": [[[1]]], "logical_count": counts.astype(float).tolist(), "rank": 0},
    "bare.json": np.ndarray.tolist,
    "LOAD.NPY": lambda counts: np.asfortranarray(counts.astype(">u2")),
    "named.npz": lambda counts: {"counts": counts, "seq_lens": np.arange(3)},
    "unnamed.npz": lambda counts: {"arr_0": counts.astype(np.float32)},
}


@pytest.mark.parametrize("name", FILES)
def test_totals_steps_and_rings_in_every_container(tmp_path, name):
    unused = np.zeros_like(STEPS)
    for counts, expected in (
        (TOTALS, TOTALS),
        (STEPS, STEPS),
        (np.concatenate((unused, STEPS, unused)), STEPS),
        (np.concatenate((STEPS[1:], unused, STEPS[:1])), STEPS if "sglang" in name else STEPS[[1, 2, 0]]),
    ):
        assert np.array_equal(read_load(saved(tmp_path / name, FILES[name](counts))), expected)


def test_a_table_with_steps(tmp_path):
    rows = [[step, layer, *STEPS[step, layer]] for layer in range(5) for step in range(3)]
    assert np.array_equal(read_load(saved(tmp_path / "load.csv", csv([["step", "layer", *range(8)], *rows]))), STEPS)


def test_a_dump_from_a_gpu(tmp_path):
    with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
        path = saved(tmp_path / "load.pt", {"logical_count": torch.tensor(STEPS)})
    assert b"cuda:3" in path.read_bytes()
    assert np.array_equal(read_load(path), STEPS)


def test_tokens_are_counted_without_their_padding(tmp_path):
    ids = RNG.integers(-1, 7, (50, 5, 2))
    expected = (ids[..., None] == np.arange(8)).sum(axis=(0, 2))
    assert np.array_equal(read_load(saved(tmp_path / "a.npz", {"topk_ids": ids, "num_experts": 8})), expected)
    assert np.array_equal(read_load(saved(tmp_path / "b.npz", {"topk_ids": ids, "counts": expected})), expected)
    with pytest.warns(UserWarning, match="taken to have 7"):
        assert np.array_equal(read_load(saved(tmp_path / "c.npz", {"topk_ids": ids})), expected[:, :7])
    assert "ambiguous" in cause(saved(tmp_path / "d.npz", {"topk_ids": ids, "counts": expected + 1}))


def test_the_ranks_records_are_summed_by_logical_expert(tmp_path):
    placement = np.tile([*range(7, -1, -1), 0, 1], (5, 1))
    for rank, share in enumerate((STEPS // 3, STEPS - STEPS // 3)):
        physical = np.concatenate((share[..., ::-1], share[..., :2] // 2), axis=2)
        physical[..., [7, 6]] -= share[..., :2] // 2
        records = [
            {"forward_pass_id": 9 + n, "rank": rank, "global_physical_count": torch.tensor(step)}
            for n, step in enumerate(physical)
        ]
        last = saved(
            tmp_path / f"dump_{rank}.pt", {"records": records, "last_physical_to_logical_map": torch.tensor(placement)}
        )
    assert np.array_equal(read_load(tmp_path), STEPS)
    saved(tmp_path / "later.pt", last.read_bytes())
    assert "of rank 1 too" in cause(tmp_path)


def test_tensorrts_ranks_are_summed_under_the_models_layer_numbers(tmp_path):
    saved(tmp_path / "meta_info.json", {"num_experts": 8, "ep_size": 2})
    for rank, share in enumerate((STEPS // 3, STEPS - STEPS // 3)):
        tensors = {f"{9 + step}_{3 + layer}": share[step, layer] for step in range(3) for layer in range(5)}
        save_file(tensors, tmp_path / f"rank{rank}.safetensors")
    assert np.array_equal(read_load(tmp_path), np.pad(STEPS, ((0, 0), (3, 0), (0, 0))))
    save_file({"9_99999999999": TOTALS[0]}, tmp_path / "rank2.safetensors")
    assert "too large" in cause(tmp_path)
    (tmp_path / "rank1.safetensors").unlink()
    assert "no rank1.safetensors" in cause(tmp_path)
    saved(tmp_path / "rank1.safetensors", (tmp_path / "rank0.safetensors").read_bytes()[:-9])
    assert "truncated" in cause(tmp_path)


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_or_empty_file(tmp_path, name):
    whole = saved(tmp_path / name, FILES[name](STEPS)).read_bytes()
    for size in (3, 20, len(whole) // 2, len(whole) - 3):
        assert "truncated" in cause(saved(tmp_path / name, whole[:size]))
    assert cause(saved(tmp_path / name, b"")) == "it is empty"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", {"logical_count": [[1, 2], [3]]}, "ragged: `logical_count`[1] has 1 entries"),
        ("a.json", [[[1, 2]], [[1, 2], [3, 4]]], "ragged: its content[1] has 2 entries"),
        ("a.json", [[1, 2], [3, -4]], "layer 1, expert 1 is -4"),
        ("a.json", [[1, True]], "not a number"),
        ("a.json", {"logical_count": [[]]}, "empty"),
        ("a.json", '{"counts": [[1]], "counts": [[2]]}', "stands twice"),
        ("a.json", {"physical_to_logical_map": [[0, 1]]}, "it is a placement"),
        ("a.json", "[" * 5000, "recursion"),
        ("a.npy", np.array([[[1, 2]], [[np.nan, 1]]]), "step 1, layer 0, expert 0 is NaN"),
        ("a.npy", np.array([[1, np.inf]]), "is inf"),
        ("a.npy", np.zeros((4, 2, 2)), "every count is zero"),
        ("a.npy", np.ones(4), "not [layers, experts]"),
        ("a.npy", np.array([[1], [2, 3]], object), "never unpickled"),
        ("a.npz", {"prefill": TOTALS, "decode": TOTALS}, "ambiguous: it has no `logical_count`"),
        ("a.npz", {"topk_ids": -2 * STEPS}, "no id from 0"),
        ("a.csv", csv([*TOTALS, [5, 6]]), "line 6 has 2 cells"),
        ("a.csv", csv([[5, 6], *TOTALS]), "line 1 has 2 cells"),
        ("a.csv", csv([*LABELLED, [], ["layer_5"]]), "line 7 has 1 cells"),
        ("a.csv", csv([["n/a", *range(7)], *TOTALS]).replace("n/a,0", "7,n/a"), "line 1, column 2: 'n/a'"),
        ("a.csv", "12;1.234\n17;5\n", "'1.234' is ambiguous"),
        ("a.csv", csv([*LABELLED, LABELLED[0]]), "several rows are of layer 'layer_0'"),
        ("a.csv", csv([["layer", "expert", "count"], *ENTRIES[:-2]]), "truncated: no row is of layer '4', expert '6'"),
        ("a.csv", csv([["layer", *TITLES]]), "empty"),
        ("a.csv", "layer,layer_id,e0\n0,0,5\n", "two columns are titled layer"),
        ("a.csv", "layer,e0,e0\n0,5,6\n", "two of its columns have the same number"),
        ("a.csv", "layer,e0,e2\n0,5,6\n", "2 columns are numbered from 0 to 2"),
        ("a.csv", "step,e0,e1\n0,5,6\n", "no column is titled `layer`"),
        ("a.csv", "layer,expert,prefill,decode\n0,0,5,6\n", "any of 'prefill', 'decode' may be the count"),
        ("a.csv", "layer,expert,count\n0,0,5\n0,1,6\n0,shared,7\n", "numbered alike, and one is 'shared'"),
        ("a.xls", "1,2", "format is unknown"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_load(tmp_path, name, content, expected):
    assert expected in cause(saved(tmp_path / name, content))


def test_a_pickle_runs_no_code(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    assert "weights_only" in cause(saved(tmp_path / "a.pt", {"logical_count": Toucher()}))
    assert "weights_only" in cause(saved(tmp_path / "b.pt", pickle.dumps(Toucher(), 2)))
    assert not (tmp_path / "touched").exists()


def peak_memory(function, *args):
    tracemalloc.start()
    try:
        return function(*args), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_past_the_limit_nothing_is_allocated(tmp_path):
    with (tmp_path / "sparse.json").open("wb") as file:
        file.truncate(MOST_BYTES + 2**20)
    with (tmp_path / "claims.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<i4", "fortran_order": False, "shape": (10**6, 61, 384)})
    with zipfile.ZipFile(tmp_path / "claims.npz", "w") as archive:
        archive.write(tmp_path / "claims.npy", "counts.npy")
    saved(tmp_path / "expanded.pt", torch.ones(1).expand(10**6, 61, 384))
    saved(tmp_path / "repeated.pt", [[[1] * 2000] * 2000] * 2000)
    for path in tmp_path.iterdir():
        message, peak = peak_memory(cause, path)
        assert "the limit is 4,096 MiB" in message
        assert peak < 2**24


def test_sizes_that_no_model_has_are_refused_before_anything_is_allocated(tmp_path):
    wide = {
        "records": [{"forward_pass_id": 0}],
        "last_physical_to_logical_map": torch.full((1, 1), 8191).expand(10**5, 1),
    }
    files = {
        "experts.npz": {"topk_ids": np.zeros((1, 1, 1), np.uint8), "num_experts": 150_000_000},
        "zeros.npz": {"counts": np.zeros((1, 10**8), np.uint8)},
        "sparse.pt": torch.sparse_coo_tensor([[0], [0]], [1], (2, 10**8), check_invariants=True),
        "records.pt": wide,
        "layers.csv": "layer_id,expert_id,count\n40000000,7,1\n",
    }
    for name, content in files.items():
        message, peak = peak_memory(cause, saved(tmp_path / name, content))
        assert "the limit is 4096 layers of 8192 experts" in message
        assert peak < 2**24


@pytest.fixture(scope="module")
def large_dump():
    steps = np.random.default_rng(0).integers(300, 9999, (400, 12, 256))
    return steps, json.dumps(steps.tolist())


@pytest.mark.parametrize("form", ["STEPS", '{"rate": NaN, "logical_count": STEPS, "note": {"logical_count": [[[1]]]}}'])
def test_a_large_dump_in_json_is_never_held_as_lists(tmp_path, large_dump, form):
    steps, text = large_dump
    counts, peak = peak_memory(read_load, saved(tmp_path / "load.json", form.replace("STEPS", text)))
    assert np.array_equal(counts, steps)
    # As a list, each count would take 36 bytes.
    assert peak < 2 * len(text) + 10 * steps.size


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ('{"logical_count": [STEPS', "truncated"),
        ('{"logical_count": [STEPS], "logical_count": [[1]]}', "`logical_count` stands twice"),
        ("[STEPS, [[1, 2]]]", "ragged: step 400 has shape [1, 2], and step 0 [12, 256]"),
        ("[[[1, 2], [3]], STEPS]", "ragged: step 0[1] has 1 entries"),
        ('[[[1, "2"]], STEPS]', "step 0[0][1] is '2', which is not a number"),
        ("[ROW]", "it is too large"),
    ],
)
def test_a_bad_large_dump_in_json(tmp_path, large_dump, form, expected):
    text = form.replace("STEPS", large_dump[1][1:-1]).replace("ROW", "1," * 2**22 + "1")
    assert expected in cause(saved(tmp_path / "load.json", text))


def test_a_ring_is_unwound_in_its_own_memory(tmp_path):
    # A step's layers are alike only so that the file is quick to compress.
    ring = RNG.integers(1, 99, (200, 1, 384), np.int32).repeat(61, axis=1)
    ring[70:90] = 0
    steps, peak = peak_memory(read_load, saved(tmp_path / "ring.npz", {"logical_count": ring}))
    assert np.array_equal(steps, np.roll(ring, -90, axis=0)[:180])
    assert peak < 1.1 * ring.nbytes


IS_MOE = np.array([False, True, True])
ROWS = [[0, 1, 2, 3, 0, 1], [3, 2, 1, 1, 0, 3], [2, 0, 1, 3, 2, 0]]


def ascend(rows, **changes):
    devices = [[{"device_id": 1, "device_expert": row[3:]}, {"device_id": 0, "device_expert": row[:3]}] for row in rows]
    layers = [{"layer_id": layer, "device_count": 2, "device_list": both} for layer, both in enumerate(devices)]
    return {"moe_layer_count": len(rows), "layer_list": layers} | changes


def tensorrt(layers, slots=6):
    return yaml.safe_dump({"num_slots": slots, "layer_updates_per_iter": 0, "initial_global_assignments": layers})


def placement_of(path):
    return read_placement(path, IS_MOE, 4).rows.tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", {"physical_to_logical_map": ROWS}),
        ("a.pt", {"physical_to_logical_map": torch.tensor(ROWS)}),
        ("a.json", ascend(ROWS[1:])),
        ("A.YML", tensorrt({2: ROWS[2], 1: ROWS[1]})),
        ("a.npy", np.array(ROWS[1:])),
        ("a.csv", csv([range(6), *ROWS])),
    ],
    ids=range(6),
)
def test_placements_are_brought_to_the_models_layers(tmp_path, name, content):
    assert placement_of(saved(tmp_path / name, content, "utf-16")) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", [*ROWS[:2], [0, 1, 1, 3, 3, 3]], "layer 2 has no slot for expert 2"),
        ("a.json", [*ROWS[:2], [0, 1, 2, 3, 4, 5]], "layer 2, slot 4 has expert 4"),
        ("a.json", [*ROWS[:2], [0, 1, 2, 3, 0.5, 0]], "has expert 0.5"),
        ("a.json", ROWS * 2, "does not fit"),
        ("a.json", {"logical_count": ROWS}, "not a placement"),
        ("a.json", ascend([*ROWS, ROWS[0]]), "does not fit"),
        ("a.json", ascend(ROWS[1:], moe_layer_count=3), "`moe_layer_count` is 3"),
        ("a.json", ascend([ROWS[1], ROWS[2][:5]]), "ragged"),
        ("a.yaml", tensorrt({0: ROWS[1], 1: ROWS[2]}), "has no layer 2"),
        ("a.yaml", tensorrt({1: ROWS[1], 2: ROWS[2]}, slots=8), "`num_slots` is 8"),
        ("a.yaml", "initial_global_assignments: {1: [0, 1", "truncated"),
    ],
    ids=range(11),
)
def test_a_bad_placement(tmp_path, name, content, expected):
    assert expected in cause(saved(tmp_path / name, content), placement_of)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    def write(path):
        with replacing(path) as file:
            file.write(b"half")
            raise OSError(28, "No space left on device")

    path = saved(tmp_path / "out.json", "old")
    assert cause(path, write) == "No space left on device"
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
