# cmake -S examples/libtorch -B build -DCMAKE_PREFIX_PATH=/path/to/libtorch && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(modelkiln_libtorch_example CXX)

find_package(Torch REQUIRED)

foreach(program train infer)
  add_executable(${program} ${program}.cpp)
  target_compile_features(${program} PRIVATE cxx_std_20)
  target_link_libraries(${program} PRIVATE ${TORCH_LIBRARIES})
endforeach()
