"""Keeping in-memory environments on the device, where they fit."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm.data.environment import Environment, Table
from domainbed_icrm.data.transfer import to_device

#: Of the device's free memory. The rest is for the step, and for jobs that share the card.
MAX_SHARE = 1 / 8

#: Neighbouring examples of one environment, as indices into it.
Run = tuple[Environment, np.ndarray]


def room_on(device: torch.device | None) -> float:
    return MAX_SHARE * torch.cuda.mem_get_info(device)[0] if device and device.type == "cuda" else 0


@dataclass(frozen=True)
class Form:
    table: Table
    #: Equal for tables whose rows can be stacked and finished together.
    kind: Hashable
    shape: tuple[int, ...]
    dtype: torch.dtype


class Resident:
    """Rows come from the device or from the host, and are the same either way."""

    def __init__(self, candidates: Sequence[Environment], device: torch.device | None) -> None:
        self.candidates, self.device = candidates, device
        self._forms: dict[int, tuple[Environment, Form | None]] = {}
        self._rows: dict[Hashable, Tensor | None] = {}
        self._starts: dict[int, int] = {}

    def form(self, env: Environment) -> Form | None:
        if id(env) not in self._forms:
            form = None
            if table := env.table():
                row = torch.from_numpy(table.read(np.arange(1)))[0]
                form = Form(table, (table.finish, row.shape, row.dtype), row.shape, row.dtype)
            self._forms[id(env)] = env, form
        return self._forms[id(env)][1]

    def rows(self, runs: Sequence[Run], form: Form) -> Tensor:
        """On the device. All the runs are of `form`'s kind."""
        if form.kind not in self._rows:
            self._rows[form.kind] = self._upload(form)
        held = self._rows[form.kind]
        if held is not None and all(id(env) in self._starts for env, _ in runs):
            places = np.concatenate([self._starts[id(env)] + indices for env, indices in runs])
            return held[to_device(torch.from_numpy(places), self.device)]
        rows = np.concatenate([self._read(env, indices) for env, indices in runs])
        return to_device(torch.from_numpy(rows), self.device)

    def _read(self, env: Environment, indices: np.ndarray) -> np.ndarray:
        form = self.form(env)
        assert form
        return form.table.read(indices)

    def _upload(self, form: Form) -> Tensor | None:
        if not (room := room_on(self.device)):
            return None
        alike = [
            env for env in self.candidates if (own := self.form(env)) and own.kind == form.kind
        ]
        count = sum(map(len, alike))
        if count * np.prod(form.shape) * form.dtype.itemsize > room:
            return None
        held, start = torch.empty(count, *form.shape, dtype=form.dtype, device=self.device), 0
        for env in alike:
            self._starts[id(env)] = start
            for indices in np.split(np.arange(len(env)), range(4096, len(env), 4096)):
                held[start : start + len(indices)] = torch.from_numpy(self._read(env, indices))
                start += len(indices)
        return held
