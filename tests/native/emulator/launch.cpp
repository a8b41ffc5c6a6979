// The real launchers and kernels, over the stand-in for cuda/platform.cuh in this folder.
#include "cuda/launch.cu"
