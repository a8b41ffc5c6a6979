# Programs that run the kernels without torch; tests/test_native.py builds and drives them.

add_executable(probe probe.cpp)
target_link_libraries(probe PRIVATE fgan_core fgan_portable)
# The scalar form fuses its multiply-adds, as it does on a GPU.
target_compile_options(probe PRIVATE ${FGAN_AVX2_FLAGS})

foreach(real float double)
  add_library(emulated_${real} OBJECT emulator/launch.cpp)
  target_compile_definitions(emulated_${real} PRIVATE FGAN_REAL=${real})
  target_include_directories(emulated_${real} BEFORE PRIVATE emulator)
  target_compile_options(emulated_${real} PRIVATE -fno-strict-aliasing)
endforeach()

add_executable(check_kernels check_kernels.cpp check_pairs.cpp)
target_link_libraries(check_kernels PRIVATE ${FGAN_KERNELS} emulated_float emulated_double)
