cmake_minimum_required(VERSION 3.25)
project(convpack LANGUAGES CXX)

option(CONVPACK_TOOLS "Build scripts/time_kernels.cc too" OFF)
option(CONVPACK_EVERY_GPU "Build for all supported GPUs, as the wheel does" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
function(locate result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/locate.py" ${ARGN}
    OUTPUT_VARIABLE path COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${path}" PARENT_SCOPE)
endfunction()

if(NOT DEFINED ENV{CUDACXX} AND NOT CMAKE_CUDA_COMPILER)
  locate(nvcc nvcc "${PROJECT_BINARY_DIR}/cuda12")
  set(CMAKE_CUDA_COMPILER "${nvcc}")
  # The wheels keep their libraries in lib, where nvcc looks in lib64.
  cmake_path(GET nvcc PARENT_PATH nvcc_folder)
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${nvcc_folder}/../lib\"")
endif()
if(CONVPACK_EVERY_GPU)
  set(CMAKE_CUDA_ARCHITECTURES 75 80 90)
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
# This level is only for the host's part of a .cu file, which does little.
set(CMAKE_CUDA_FLAGS_RELEASE "-O1 -DNDEBUG" CACHE STRING "")
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

if(DEFINED ENV{ONNXRUNTIME_ROOT})
  set(onnxruntime_root "$ENV{ONNXRUNTIME_ROOT}")
else()
  locate(onnxruntime_root onnxruntime "${PROJECT_BINARY_DIR}/onnxruntime")
endif()
find_path(ONNXRUNTIME_INCLUDE onnxruntime_c_api.h REQUIRED NO_DEFAULT_PATH
  PATHS "${onnxruntime_root}/include" PATH_SUFFIXES onnxruntime onnxruntime/core/session)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

set(generated "${PROJECT_BINARY_DIR}/generated")
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/scripts/generate_kernels.py" "${generated}"
  COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY
  CMAKE_CONFIGURE_DEPENDS scripts/generate_kernels.py scripts/kernel_instances.toml)
include_directories("${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}")
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# wgmma exists on sm_90 alone, and no later GPU can compile it.
file(GLOB hopper_sources "${generated}/warpgroup_*.cu" kernels/families/*/warpgroup_*.cu)
add_library(convpack_hopper OBJECT ${hopper_sources})
set_target_properties(convpack_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS kernels/*.cc kernels/*.cu)
list(REMOVE_ITEM kernel_sources ${hopper_sources})
file(GLOB instance_sources "${generated}/warp_*.cu" "${generated}/*.cc")
add_library(convpack_kernels OBJECT ${instance_sources} ${kernel_sources})
# Parsing these would otherwise be half of the time that a C++ file takes.
target_precompile_headers(convpack_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${PROJECT_SOURCE_DIR}/cmake/precompiled.h>")
if(CONVPACK_EVERY_GPU)
  # Blackwell's machine code comes from the PTX that runs on the H100, which saves two compilations.
  target_compile_options(convpack_kernels PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90,code=sm_100>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90,code=sm_120>")
endif()
target_link_libraries(convpack_kernels PUBLIC ${CMAKE_DL_LIBS} $<TARGET_OBJECTS:convpack_hopper>)

file(GLOB adapter_sources CONFIGURE_DEPENDS onnx_ops/*.cc plugins/*.cc)
add_library(convpack MODULE ${adapter_sources})
target_include_directories(convpack SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE}")
target_link_libraries(convpack PRIVATE convpack_kernels)
# The static CUDA runtime must stay private, beside whichever one the host process has loaded.
# A runtime may unload the library while sessions made from the same options still use it.
target_link_options(convpack PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map" "LINKER:-z,defs,-z,nodelete")
install(TARGETS convpack DESTINATION convpack)

if(CONVPACK_TOOLS)
  add_executable(time_kernels scripts/time_kernels.cc)
  target_link_libraries(time_kernels PRIVATE convpack_kernels)
endif()
