# run.sh builds the fuzzers itself, with clang. This target has the main compiler and the linter
# see them too.
deltad_library(fuzz_targets common)
