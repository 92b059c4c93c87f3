#include "tests/sim/world.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"

struct appointment {
    int64_t at_ns;
    uint64_t order;
    struct actor *actor;
    void (*happen)(void *argument);
    void *argument;
};

struct world *world_create(uint64_t seed) {
    struct world *world = alloc_array(1, sizeof *world);
    world->seed = seed;
    world->now_ns = NS_PER_S;
    return world;
}

void world_destroy(struct world *world) {
    for (size_t i = 0; i < world->block_count; i++) {
        free(world->blocks[i]);
    }
    id_map_release(&world->nodes);
    free(world->blocks);
    free(world->agenda);
    free(world);
}

void *world_alloc(struct world *world, size_t count, size_t item_bytes) {
    world->blocks = alloc_reserve(world->blocks, &world->block_capacity, world->block_count + 1,
                                  sizeof *world->blocks);
    return world->blocks[world->block_count++] = alloc_array(count, item_bytes);
}

void *world_copy(struct world *world, const void *items, size_t count, size_t item_bytes) {
    void *copy = world_alloc(world, count, item_bytes);
    return count == 0 ? copy : memcpy(copy, items, count * item_bytes);
}

uint64_t world_mix(uint64_t a, uint64_t b) {
    uint64_t bits = (a ^ (a >> 29)) * UINT64_C(0xbf58476d1ce4e5b9) + b + 1;
    bits = (bits ^ (bits >> 32)) * UINT64_C(0x94d049bb133111eb);
    return bits ^ (bits >> 31);
}

int64_t world_between(struct world *world, int64_t least, int64_t most) {
    uint64_t bits = world_mix(world_mix(world->seed, 0), world->random++);
    return least + (int64_t)(bits % (uint64_t)(most - least + 1));
}

bool world_chance(struct world *world, int per_thousand) {
    return world_between(world, 0, 999) < per_thousand;
}

int64_t world_latency_ns(struct world *world) {
    return world_between(world, 20 * NS_PER_US, (world_chance(world, 20) ? 20 : 1) * NS_PER_MS);
}

static bool earlier(const struct appointment *a, const struct appointment *b) {
    return a->at_ns != b->at_ns ? a->at_ns < b->at_ns : a->order < b->order;
}

static void push(struct world *world, struct appointment appointment) {
    world->agenda = alloc_reserve(world->agenda, &world->agenda_capacity, world->agenda_count + 1,
                                  sizeof *world->agenda);
    size_t place = world->agenda_count++;
    while (place > 0 && earlier(&appointment, &world->agenda[(place - 1) / 2])) {
        world->agenda[place] = world->agenda[(place - 1) / 2];
        place = (place - 1) / 2;
    }
    world->agenda[place] = appointment;
}

static struct appointment pop(struct world *world) {
    struct appointment *agenda = world->agenda;
    struct appointment first = agenda[0];
    struct appointment last = agenda[--world->agenda_count];
    size_t place = 0;
    for (size_t child = 1; child < world->agenda_count; child = 2 * place + 1) {
        child += child + 1 < world->agenda_count && earlier(&agenda[child + 1], &agenda[child]);
        if (!earlier(&agenda[child], &last)) {
            break;
        }
        agenda[place] = agenda[child];
        place = child;
    }
    agenda[place] = last;
    return first;
}

void world_after(struct world *world, int64_t delay_ns, struct actor *actor,
                 void (*happen)(void *argument), void *argument) {
    push(world, (struct appointment){world->now_ns + delay_ns, world->appointments++, actor, happen,
                                     argument});
}

void world_run(struct world *world, int64_t duration_ns) {
    int64_t end_ns = world->now_ns + duration_ns;
    while (world->violation[0] == '\0' && world->agenda_count > 0 &&
           world->agenda[0].at_ns <= end_ns) {
        struct appointment next = pop(world);
        world->now_ns = next.at_ns;
        if (next.actor != NULL && next.actor->thaw_ns > world->now_ns) {
            next.at_ns = next.actor->thaw_ns;
            push(world, next);
        } else if (next.actor == NULL || !next.actor->dead) {
            next.happen(next.argument);
        }
    }
    world->now_ns = end_ns;
}

void world_violate(struct world *world, const char *format, ...) {
    if (world->violation[0] == '\0') {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(world->violation, sizeof world->violation, format, arguments);
        va_end(arguments);
    }
}

void world_trace(const struct world *world, const char *format, ...) {
    if (world->tracing) {
        printf("%10.6f ", (double)world->now_ns / NS_PER_S);
        va_list arguments;
        va_start(arguments, format);
        vprintf(format, arguments);
        va_end(arguments);
        putchar('\n');
    }
}
