cmake_minimum_required(VERSION 3.26)
project(rmm_ext LANGUAGES CXX)

set(SUPPORTED_RMM 26.8 26.10)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Threads REQUIRED)
find_library(ZLIB NAMES libz.so.1 z REQUIRED)

# RMM's own CMake package would ask for a CUDA toolkit; its headers and library are all we need.
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/locate.py"
  OUTPUT_VARIABLE located COMMAND_ERROR_IS_FATAL ANY)
cmake_language(EVAL CODE "${located}")

file(READ "${RMM_INCLUDE}/rmm/version_config.hpp" rmm_version)
string(REGEX MATCH "MAJOR +([0-9]+).*MINOR +0*([0-9]+)" _ "${rmm_version}")
set(RMM_RELEASE "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
list(GET SUPPORTED_RMM 0 oldest_rmm)
if(RMM_RELEASE VERSION_LESS oldest_rmm)
  message(FATAL_ERROR "rmm_ext needs RMM ${oldest_rmm} or newer, but ${RMM_RELEASE} is installed. Upgrade RMM.")
elseif(NOT RMM_RELEASE IN_LIST SUPPORTED_RMM)
  message(WARNING "rmm_ext is tested with RMM ${SUPPORTED_RMM}, not with ${RMM_RELEASE}.")
endif()
file(CONFIGURE OUTPUT _build.py CONTENT "RMM_RELEASE = \"${RMM_RELEASE}\"\n")

# All global state lives in this one library. The allocation path is one translation unit, so
# that it is inlined across the layers.
set(cpp "${PROJECT_SOURCE_DIR}/rmm_ext/_cpp")
file(GLOB_RECURSE allocation_path CONFIGURE_DEPENDS "${cpp}/*.cpp")
file(GLOB services CONFIGURE_DEPENDS "${cpp}/ipc/*.cpp" "${cpp}/top/*.cpp" "${cpp}/trace/*.cpp")
list(REMOVE_ITEM allocation_path ${services})
set_source_files_properties(${allocation_path} PROPERTIES UNITY_GROUP allocation_path)
add_library(rmm_ext SHARED ${allocation_path} ${services})
set_target_properties(rmm_ext PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(rmm_ext PUBLIC "${cpp}")
target_include_directories(rmm_ext SYSTEM PUBLIC ${DEPENDENCY_INCLUDES})
target_compile_options(rmm_ext PRIVATE -Wall -Wextra -fno-semantic-interposition)
# Above all, nothing may need the CUDA runtime, whose major version we do not know.
target_link_options(rmm_ext PRIVATE -Wl,--no-undefined)
target_link_libraries(rmm_ext PUBLIC "${RMM_LIBRARY}" PRIVATE ${CMAKE_DL_LIBS} Threads::Threads "${ZLIB}")
install(TARGETS rmm_ext LIBRARY DESTINATION rmm_ext/_native)
install(FILES "${PROJECT_BINARY_DIR}/_build.py" DESTINATION rmm_ext/_base)

file(GLOB modules CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/rmm_ext/*/*.pyx")
foreach(source IN LISTS modules)
  cmake_path(GET source STEM module)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME package)
  add_custom_command(
    OUTPUT ${module}.cpp
    COMMAND Python::Interpreter -m cython --cplus -3 -I "${PROJECT_SOURCE_DIR}"
            --module-name rmm_ext.${package}.${module} "${source}" -o ${module}.cpp
    DEPENDS "${source}" "${PROJECT_SOURCE_DIR}/rmm_ext/_native/_core.pxd"
            "${PROJECT_BINARY_DIR}/_build.py"
    VERBATIM)
  # The stable ABI makes one wheel serve every Python from 3.11 on.
  python_add_library(${module} MODULE USE_SABI 3.11 WITH_SOABI "${PROJECT_BINARY_DIR}/${module}.cpp")
  target_compile_definitions(${module} PRIVATE "CYTHON_EXTERN_C=extern \"C\"")
  target_include_directories(${module} PRIVATE "${cpp}")
  if(package STREQUAL "_native")  # the others must load without RMM
    target_link_libraries(${module} PRIVATE rmm_ext)
  endif()
  install(TARGETS ${module} LIBRARY DESTINATION rmm_ext/${package})
endforeach()
