// Calls the entry point once. Standard input holds the bytes of each argument in turn, and standard output gets
// those of each tensor that is written.
#include <stdio.h>
#include <stdlib.h>

#include "entry.h"
#include "meshfold_numbers.h"

typedef struct { mf_tensor tensor; bool is_argument, is_written; } parameter;

static void check(const char *problem) {
    if (!problem) return;
    fprintf(stderr, "%s\n", problem);
    exit(2);
}

static void read_arguments(parameter *given, size_t count) {
    for (; count--; ++given) {
        const size_t bytes = mf_bytes_of(given->tensor);
        if (!(given->tensor.data = mf_allocate(bytes))) check("out of memory");
        if (given->is_argument && fread(given->tensor.data, 1, bytes, stdin) != bytes) {
            check("standard input is shorter than the arguments that entry.h lists");
        }
    }
    if (getchar() != EOF) check("standard input is longer than the arguments that entry.h lists");
}

static void write_results(parameter *given, size_t count) {
    for (; count--; ++given) {
        if (given->is_written) fwrite(given->tensor.data, 1, mf_bytes_of(given->tensor), stdout);
        mf_release(given->tensor.data);
    }
    if (fflush(stdout) || ferror(stdout)) check("cannot write the results");
}
