"""A mapped checkpoint and the device's copy are not both resident."""

import pytest
import torch
from support import assert_same, output_of


def test_a_mapped_file_leaves_memory_as_it_is_uploaded(tmp_path):
    torch.save({"weight": torch.ones(16 << 20)}, tmp_path / "model.pt")
    grown = output_of(f"""
        import resource, torch, torch_singa
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        state, before = torch.load({str(tmp_path / "model.pt")!r}, mmap=True), resident()
        moved = state["weight"].to("singa")
        print((resident() - before) / moved.nbytes)
        assert state["weight"].eq(1).all() and moved.eq(1).all()
    """)
    assert float(grown) < 1.2


@pytest.mark.parametrize("shared", [False, True])
def test_changes_to_a_mapped_tensor_outlast_its_upload(shared, tmp_path):
    (path := tmp_path / "floats").write_bytes(bytes(4 << 20))
    mapped, expected = torch.from_file(str(path), shared=shared, size=1 << 20), torch.zeros(1 << 20)
    mapped[::5000] = expected[::5000] = 3
    torch.singa.reset_peak_memory_stats()
    assert_same([mapped.to("singa"), mapped], [expected, expected], rtol=0, atol=0)
