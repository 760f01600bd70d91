# Puts the notices of the third-party code inside the module into the wheel. Each comes from the
# package that supplied the code, so it matches what was compiled.

set(NOTICES "${SKBUILD_METADATA_DIR}/licenses/third_party")

# Installs the licence of the Python distribution that holds the package in `folder`.
function(install_licence folder distribution name)
  file(GLOB licence "${folder}/../${distribution}-*.dist-info/licenses/*")
  install(FILES ${licence} DESTINATION "${NOTICES}/${name}")
endfunction()

# Installs the comment that opens a header.
function(install_header_notice header name)
  file(READ "${header}" text)
  string(FIND "${text}" "*/" end)
  string(SUBSTRING "${text}" 0 ${end} notice)
  file(WRITE "${CMAKE_BINARY_DIR}/notices/${name}/NOTICE" "${notice}*/\n")
  install(FILES "${CMAKE_BINARY_DIR}/notices/${name}/NOTICE" DESTINATION "${NOTICES}/${name}")
endfunction()

install_licence("${NANOBIND_DIR}" nanobind nanobind)
install_header_notice("${NANOBIND_DIR}/ext/robin_map/include/tsl/robin_map.h" robin_map)
install_licence("${JAXLIB_DIR}" jaxlib xla_ffi)
install_header_notice("${JAXLIB_DIR}/include/xla/ffi/api/ffi.h" xla_ffi)
find_python_package(nvidia NVIDIA_DIR)
install_licence("${NVIDIA_DIR}" nvidia_cuda_runtime cuda)
