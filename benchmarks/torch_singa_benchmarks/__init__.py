"""The benchmarks behind `python -m torch_singa bench`. A package apart, so that peers run without the device."""
