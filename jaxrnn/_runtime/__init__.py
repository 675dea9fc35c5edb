"""The extension modules, the devices, and the compiler of GPU kernels."""
