#include "daemon/ctl/samples.h"

#include <assert.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"

void samples_add(struct samples *samples, double value) {
    samples->values =
        alloc_reserve(samples->values, &samples->capacity, samples->count + 1, sizeof(value));
    samples->values[samples->count++] = value;
}

static int compare(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

static double quantile(const struct samples *sorted, double share) {
    double place = share * (double)(sorted->count - 1);
    size_t below = (size_t)place;
    size_t above = MIN(below + 1, sorted->count - 1);
    return sorted->values[below] +
           (place - (double)below) * (sorted->values[above] - sorted->values[below]);
}

struct summary samples_summarize(struct samples *samples) {
    assert(samples->count > 0);
    qsort(samples->values, samples->count, sizeof(double), compare);
    double sum = 0;
    for (size_t i = 0; i < samples->count; i++) {
        sum += samples->values[i];
    }
    return (struct summary){
        .mean = sum / (double)samples->count,
        .p50 = quantile(samples, 0.5),
        .p90 = quantile(samples, 0.9),
        .p99 = quantile(samples, 0.99),
        .max = quantile(samples, 1),
    };
}

void samples_release(struct samples *samples) {
    free(samples->values);
}
