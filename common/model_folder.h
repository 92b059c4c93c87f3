// The checkpoint folder that --model names, and the JSON files in it.
#pragma once

#include <jansson.h>

#include "common/status.h"

// `model` is a folder, or a repo id such as moonshotai/Kimi-Linear-48B-A3B-Instruct that has been
// downloaded to the Hugging Face cache. The caller frees `*folder`.
enum status model_folder_resolve(const char *model, char **folder, struct error *error);

// Reads a file that holds one JSON object. A missing file is STATUS_NOT_FOUND. Messages name it.
// Every number comes as a real, since published files hold integers that overflow 64 bits.
enum status model_folder_read_json(const char *folder, const char *name, json_t **object,
                                   struct error *error);

// Refuses the small text file that a clone without Git LFS leaves in place of a large one.
// `start` is the beginning of the file at `path`.
enum status model_folder_refuse_pointer(const char *path, const void *start, size_t bytes,
                                        struct error *error);
