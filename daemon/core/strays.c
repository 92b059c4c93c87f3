// Remembers what absent workers held, so that one that returns cannot bring a deleted context back.
#include "common/alloc.h"
#include "daemon/core/state.h"

enum {
    MOST_STRAYS = 4096 // A dead worker never returns, so the oldest are forgotten.
};

static bool is_of(const struct stray *stray, const struct member *member,
                  const struct context_name *name) {
    return stray->instance == member->view.hello.instance &&
           (name == NULL || context_name_equal(&stray->name, name));
}

void strays_add(struct coordinator *core, const struct member *member,
                const struct context_name *name) {
    if (core->strays == NULL) {
        core->strays = alloc_array(MOST_STRAYS, sizeof *core->strays);
    }
    if (core->stray_count == MOST_STRAYS) {
        memmove(core->strays, core->strays + 1, --core->stray_count * sizeof *core->strays);
    }
    core->strays[core->stray_count++] =
        (struct stray){.instance = member->view.hello.instance, .name = *name};
}

void strays_mark_deleted(struct coordinator *core, const struct context_name *name) {
    for (size_t i = 0; i < core->stray_count; i++) {
        core->strays[i].deleted |= context_name_equal(&core->strays[i].name, name);
    }
}

bool strays_is_deleted(const struct coordinator *core, const struct member *member,
                       const struct context_name *name) {
    for (size_t i = 0; i < core->stray_count; i++) {
        if (core->strays[i].deleted && is_of(&core->strays[i], member, name)) {
            return true;
        }
    }
    return false;
}

void strays_remove(struct coordinator *core, const struct member *member,
                   const struct context_name *name) {
    size_t kept = 0;
    for (size_t i = 0; i < core->stray_count; i++) {
        if (!is_of(&core->strays[i], member, name)) {
            core->strays[kept++] = core->strays[i];
        }
    }
    core->stray_count = kept;
}
