"""The module and the source line that each op comes from. The extension asks as the op is recorded."""

import sys
import time
from types import CodeType
from typing import NamedTuple

import torch
from torch import nn

from torch_singa._call_site import users_line

_MODULE_CALL = nn.Module._call_impl.__code__
# A view records nothing, so its gradient goes to the next op that does, if that comes within this many.
_MOST_VIEWS = 8


class Site(NamedTuple):
    module: str = ""
    line: str = ""
    is_backward: bool = False


class CallSites:
    def __init__(self, below: CodeType) -> None:
        self.seconds = 0.0  # spent here
        self._below = below
        self._numbers = {Site(): 0}
        self._sites = [Site()]
        self._forward: dict[int, Site] = {}  # by the sequence number of the op's node in autograd
        self._names: dict[int, tuple[nn.Module, dict[int, str]]] = {}  # by the id of each outermost module

    def __getitem__(self, number: int) -> Site:
        return self._sites[number] if number < len(self._sites) else Site()

    def close(self) -> None:
        self._names.clear()

    def line(self) -> str:
        start = time.perf_counter()
        line = users_line(self._below)
        self.seconds += time.perf_counter() - start
        return line

    def number(self) -> int:
        start = time.perf_counter()
        site = self._site()
        if site not in self._numbers:
            self._numbers[site] = len(self._sites)
            self._sites.append(site)
        self.seconds += time.perf_counter() - start
        return self._numbers[site]

    def _site(self) -> Site:
        """An op of the backward pass has the site of the op whose gradient it computes."""
        node = torch._C._current_autograd_node()
        if node is not None:
            first = node._sequence_nr()
            for sequence in range(first, first + _MOST_VIEWS):
                if sequence in self._forward:
                    return self._forward[sequence]._replace(is_backward=True)
        site = Site(self._module(), users_line(self._below), node is not None)
        if node is None:
            self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, site)
        return site

    def _module(self) -> str:
        """The innermost module that is running, by its name within the outermost."""
        modules = []
        frame = sys._getframe()
        while frame.f_back and (frame := frame.f_back).f_code is not self._below:
            if frame.f_code is _MODULE_CALL:
                modules.append(frame.f_locals["self"])
        if not modules:
            return ""
        root, kind = modules[-1], type(modules[0]).__name__
        if id(root) not in self._names:
            self._names[id(root)] = root, {id(module): name for name, module in root.named_modules()}
        name = self._names[id(root)][1].get(id(modules[0]))
        return f"{name} ({kind})" if name else kind
