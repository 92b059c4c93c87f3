#include "worker/model/weights.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "common/log.h"
#include "worker/model/copies.h"
#include "worker/model/fingerprint.h"
#include "worker/model/synthetic.h"

enum {
    REMEDY_BYTES = 96
};

static enum status allocate(struct device *device, const struct catalog *catalog,
                            struct weights *weights, struct error *error) {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    device->memory(device, &free_bytes, &total_bytes);
    weights->bytes = catalog->bytes;
    if (weights->bytes <= free_bytes) {
        weights->memory = device->alloc(device, weights->bytes);
    }
    if (weights->memory != NULL) {
        return STATUS_OK;
    }
    char fp8_remedy[REMEDY_BYTES] = "";
    if (!weights->fp8_experts && catalog->expert_parameters > 0) {
        snprintf(fp8_remedy, sizeof fp8_remedy, "pass --quantization fp8, which takes %.1f GB, or ",
                 (double)(weights->bytes - catalog->expert_parameters) / 1e9);
    }
    return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                     "the weights take %.1f GB, and %s has %.1f of its %.1f GB free; %s%s",
                     (double)weights->bytes / 1e9, device->name, (double)free_bytes / 1e9,
                     (double)total_bytes / 1e9, fp8_remedy,
                     weights->bytes < total_bytes
                         ? "free the memory that other workers or programs hold"
                         : "use a device with more memory");
}

// With NULL `reads` the weights are synthetic.
static enum status materialize(struct device *device, const struct catalog *catalog,
                               const struct reads *reads, struct weights *weights,
                               struct error *error) {
    struct queue *queue = NULL;
    enum status status = allocate(device, catalog, weights, error);
    if (status == STATUS_OK) {
        status = device->queue_open(device, NULL, &queue, error);
    }
    if (status != STATUS_OK) {
        return status;
    }
    char *memory = weights->memory;
    catalog_bind(catalog, memory);
    status = reads == NULL ? synthetic_fill(device, queue, catalog, memory, error)
                           : reads_run(reads, device, memory, error);
    if (status == STATUS_OK) {
        for (size_t i = 0; i < catalog->gap_count; i++) {
            device->fill(queue, memory + catalog->gaps[i].offset, 0, catalog->gaps[i].bytes);
        }
        status = fingerprint_weights(device, queue, catalog, weights, error);
    }
    device->queue_close(queue);
    return status;
}

// A catalog to look at, which cannot be bound.
static struct catalog survey(const struct model_config *config, bool fp8_experts) {
    struct weights *unused = alloc_array(1, sizeof *unused);
    unused->fp8_experts = fp8_experts;
    struct catalog catalog;
    catalog_build(&catalog, config, unused);
    catalog.binding_count = 0;
    free(unused);
    return catalog;
}

static bool has_fp8_experts(const struct model_config *config,
                            const struct checkpoint *checkpoint) {
    struct catalog catalog = survey(config, true);
    bool found = reads_find_fp8_experts(&catalog, checkpoint);
    catalog_free(&catalog);
    return found;
}

enum status weights_measure(const struct model_config *config, struct weights_options options,
                            uint64_t *bytes, struct error *error) {
    enum status status = STATUS_OK;
    if (!options.synthetic && !options.fp8_experts) {
        struct checkpoint checkpoint;
        status = checkpoint_open(options.folder, &checkpoint, error);
        options.fp8_experts = status == STATUS_OK && has_fp8_experts(config, &checkpoint);
        checkpoint_close(&checkpoint);
    }
    struct catalog catalog = survey(config, options.fp8_experts);
    *bytes = catalog.bytes;
    catalog_free(&catalog);
    return status;
}

static enum status read_checkpoint(struct device *device, const struct catalog *catalog,
                                   const struct checkpoint *checkpoint, struct rank_poll ranks,
                                   struct weights *weights, struct error *error) {
    struct reads reads;
    enum status status = reads_plan(catalog, checkpoint, &reads, error);
    if (status == STATUS_OK) {
        if (ranks.find_dissenter == NULL || copies_are_shared(ranks, checkpoint)) {
            reads_keep_held(&reads);
        } else {
            log_info("the ranks have separate copies of the checkpoint, so each reads all %.3f GB "
                     "of its own to compare them",
                     (double)reads.file_bytes / 1e9);
            reads.hashes = alloc_array(reads.count, sizeof *reads.hashes);
        }
        status = materialize(device, catalog, &reads, weights, error);
    }
    if (status == STATUS_OK && reads.hashes != NULL) {
        status = copies_compare(ranks, catalog, &reads, error);
    }
    reads_free(&reads);
    return status;
}

static enum status load_checkpoint(struct device *device, const struct model_config *config,
                                   struct weights_options options, struct weights *weights,
                                   struct error *error) {
    struct checkpoint checkpoint;
    enum status status = checkpoint_open(options.folder, &checkpoint, error);
    if (status == STATUS_OK) {
        weights->fp8_experts = weights->fp8_experts || has_fp8_experts(config, &checkpoint);
        struct catalog catalog;
        catalog_build(&catalog, config, weights);
        status = read_checkpoint(device, &catalog, &checkpoint, options.ranks, weights, error);
        catalog_free(&catalog);
    }
    checkpoint_close(&checkpoint);
    return status;
}

static enum status synthesize(struct device *device, const struct model_config *config,
                              struct weights *weights, struct error *error) {
    struct catalog catalog;
    catalog_build(&catalog, config, weights);
    enum status status = materialize(device, &catalog, NULL, weights, error);
    catalog_free(&catalog);
    return status;
}

enum status weights_load(struct device *device, const struct model_config *config,
                         struct weights_options options, struct weights **weights,
                         struct error *error) {
    int64_t start_ns = clock_now_ns();
    struct weights *loaded = alloc_array(1, sizeof *loaded);
    loaded->fp8_experts = options.fp8_experts;
    enum status status = options.synthetic
                             ? synthesize(device, config, loaded, error)
                             : load_checkpoint(device, config, options, loaded, error);
    if (status != STATUS_OK) {
        weights_free(device, loaded);
        return status;
    }
    log_info("%.3f GB of weights, with %s experts, are on %s after %.1f s; %s %016" PRIx64,
             (double)loaded->bytes / 1e9, loaded->fp8_experts ? "FP8" : "bf16", device->name,
             (double)(clock_now_ns() - start_ns) / NS_PER_S,
             config->split.ranks > 1 || config->stage.count > 0 ? "this rank's hash is"
                                                                : "fingerprint",
             loaded->fingerprint);
    if (options.synthetic) {
        log_warning("the weights are synthetic: the model's text means nothing");
    }
    *weights = loaded;
    return STATUS_OK;
}

void weights_free(struct device *device, struct weights *weights) {
    if (weights != NULL && weights->memory != NULL) {
        device->free(device, weights->memory);
    }
    free(weights);
}
