# A project of its own, since libFuzzer needs clang. tools/fuzz.sh builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(nmgen_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(root ${PROJECT_SOURCE_DIR}/../..)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

include(${root}/cmake/compile_time.cmake)

add_compile_options(-gline-tables-only -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all
  -fsanitize-coverage-ignorelist=${PROJECT_SOURCE_DIR}/ignored.txt)
# These two make coverage depend on addresses, which differ from run to run.
add_compile_options(-fno-sanitize=vptr -fno-sanitize-coverage=stack-depth)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=address,undefined,fuzzer)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${root}/support/*.cpp ${root}/formats/*.cpp ${root}/compress/*.cpp
  ${root}/models/*.cpp)
add_library(formats STATIC ${sources})
target_include_directories(formats PUBLIC ${root} ${root}/include ${root}/templates)
target_link_libraries(formats PUBLIC Threads::Threads fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB
  PkgConfig::xxhash)
nmgen_compile_by_folder(formats)

foreach(target IN ITEMS graph config safetensors model)
  add_executable(fuzz_${target} ${target}.cpp)
  target_link_libraries(fuzz_${target} PRIVATE formats)
endforeach()
