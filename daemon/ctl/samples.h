// Measurements, and their percentiles. A zeroed struct is an empty one.
#pragma once

#include <stddef.h>

struct samples {
    double *values;
    size_t count;
    size_t capacity;
};

struct summary {
    double mean;
    double p50;
    double p90;
    double p99;
    double max;
};

void samples_add(struct samples *samples, double value);

// Sorts the samples, of which there must be some. Percentiles interpolate, as NumPy's do.
struct summary samples_summarize(struct samples *samples);

void samples_release(struct samples *samples);
