"""Inputs for the audit's kernels, and what any device's kernels make of them."""

import torch

EXPERTS, LAYER = 12, 41


def checksums(kernels, device):
    """Rows that are strided, longer than one program's part, and chosen out of order."""
    generator, found = torch.Generator().manual_seed(0), []
    for length in (1, 100, 20000):
        words = torch.randint(-(2**31), 2**31, (4, length + 3), generator=generator, dtype=torch.int32)
        sums = torch.ones(3, dtype=torch.int64, device=device)
        kernels.add_checksums(words.to(device)[:, :length], torch.tensor([3, 0, 1], device=device), sums)
        found.append(sums.tolist())
    return found


def routes(shared=1):
    """Returns right routes of 150 tokens: their ids, which are strided, their rows, and each row's expert."""
    generator = torch.Generator().manual_seed(0)
    held = torch.tensor([*range(EXPERTS - 1, -1, -1), -1, EXPERTS, 4], dtype=torch.int32)
    ids = torch.randint(EXPERTS, (150, 4), generator=generator)[:, :3]
    rows = torch.cat((EXPERTS - 1 - ids, torch.full((150, shared), EXPERTS + 1)), dim=1).int()
    return ids, rows, held


# The token, the column, the row that it is given, and the tokens that are not padding.
CHANGES = {
    "none": (0, 3, EXPERTS + 1, None),
    "an empty row": (149, 2, EXPERTS, None),
    "no row": (70, 0, -1, 71),
    "past the last row": (0, 1, 15, None),
    "the shared expert": (64, 3, 0, 100),
    "padding": (71, 0, -1, 71),
}


def tallies(kernels, device):
    found = {}
    for name, (token, column, row, live) in CHANGES.items():
        (ids, rows, held), tally = routes(), torch.zeros(2, dtype=torch.int64, device=device)
        rows[token, column], ids[5] = row, -1
        live = live and torch.tensor(live, dtype=torch.int32, device=device)
        kernels.check_routes(ids.to(device), rows.to(device), live, held.to(device), tally, LAYER, EXPERTS)
        found[name] = tally.tolist()
    return found


def on_triton(device):
    from sglang_ep.kernels.triton import audit

    return checksums(audit, device), tallies(audit, device)
