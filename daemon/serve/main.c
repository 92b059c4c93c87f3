#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "common/log.h"
#include "daemon/serve/serve.h"

// Each connection takes a descriptor, and the usual soft limit is 1,024.
static void allow_all_descriptors(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static enum status serve(int argc, char **argv, struct error *error) {
    struct serve_options options;
    enum status status = serve_options_parse(argc, argv, &options, error);
    if (status == STATUS_OK) {
        log_configure("deltad", options.log_level, options.log_format);
        allow_all_descriptors();
        status = serve_run(&options, error);
    }
    serve_options_release(&options);
    return status;
}

static enum status run(int argc, char **argv, struct error *error) {
    if (argc > 1 && strcmp(argv[1], "serve") == 0) {
        return serve(argc - 1, argv + 1, error);
    }
    static const struct command command = {
        .usage = "deltad serve --model DIR [options]",
        .summary = "A distributed inference daemon for Kimi Linear. See `deltad serve --help`.",
        .stop_at_operand = true,
    };
    flags_parse(&command, &argc, argv, error); // For --help and --version.
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "expected `deltad serve --model DIR`; see --help");
}

int main(int argc, char **argv) {
    struct error error;
    enum status status = run(argc, argv, &error);
    if (status != STATUS_OK && status != STATUS_CANCELLED) {
        log_error("%s", error.message);
    }
    return status == STATUS_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
