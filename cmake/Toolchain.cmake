# Chooses the CUDA compiler and the GPUs to compile for. docs/building.md describes the settings.

# Sets `result` to the folder of a Python package, or to "", without importing the package.
function(find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(list(u.find_spec('${name}').submodule_search_locations)[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# The user's compiler, else the one from the build requirements, else whatever CMake finds.
function(select_cuda_compiler)
  if(DEFINED ENV{CUDACXX} OR CMAKE_CUDA_COMPILER)
    return()
  endif()
  find_python_package(nvidia.cu13 toolkit)
  if(EXISTS "${toolkit}/bin/nvcc")
    set(CMAKE_CUDA_COMPILER "${toolkit}/bin/nvcc" CACHE FILEPATH "CUDA compiler")
    # The packages keep their libraries in lib, and nvcc looks in lib64.
    set(CMAKE_CUDA_FLAGS_INIT "-L\"${toolkit}/lib\"" PARENT_SCOPE)
  endif()
endfunction()

# Sets `result` to the compute capabilities of this machine's GPUs that CUDA 13 supports.
function(detect_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing RESULT_VARIABLE status ERROR_QUIET TIMEOUT 30)
  set(found "")
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${listing}")
    foreach(capability IN LISTS capabilities)
      string(REPLACE "." "" number ${capability})
      if(number GREATER_EQUAL 75 AND number LESS_EQUAL 121)
        list(APPEND found ${number})
      endif()
    endforeach()
    list(REMOVE_DUPLICATES found)
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

function(select_cuda_architectures)
  if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
    set(chosen "$ENV{CUDAARCHS}")
  elseif(CMAKE_CUDA_ARCHITECTURES)
    set(chosen "${CMAKE_CUDA_ARCHITECTURES}")
  else()
    detect_gpus(chosen)
    if(NOT chosen)
      set(chosen 80-real 90)
    endif()
  endif()
  list(JOIN chosen " " text)
  message(STATUS "jax_norms: compiling for CUDA architectures ${text}")
  set(CMAKE_CUDA_ARCHITECTURES "${chosen}" PARENT_SCOPE)
  set(ARCHITECTURES_TEXT "${text}" PARENT_SCOPE)
endfunction()
