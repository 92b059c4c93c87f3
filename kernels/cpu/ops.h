// The CPU's operations. Their contracts are in kernels/ops/.
#pragma once

#include "kernels/ops.h"

void cpu_embed(struct queue *queue, const struct embed_args *args);
void cpu_project(struct queue *queue, const struct project_args *args);
void cpu_accumulate(struct queue *queue, const struct accumulate_args *args);
void cpu_kda(struct queue *queue, const struct kda_args *args);
void cpu_mla(struct queue *queue, const struct mla_args *args);
void cpu_moe(struct queue *queue, const struct moe_args *args);
void cpu_dispatch(struct queue *queue, const struct dispatch_args *args);
void cpu_experts(struct queue *queue, const struct experts_args *args);
void cpu_combine(struct queue *queue, const struct dispatch_args *args);
void cpu_sample(struct queue *queue, const struct sample_args *args);
void cpu_digest(struct queue *queue, const struct digest_args *args);
void cpu_randomize(struct queue *queue, const struct randomize_args *args);
void cpu_quantize(struct queue *queue, const struct quantize_args *args);
void cpu_stopwatch(struct queue *queue, const struct stopwatch_args *args);
