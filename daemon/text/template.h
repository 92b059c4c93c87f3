// Chat is rendered by our own code, so a checkpoint's template has to be one that it matches.
#pragma once

#include "daemon/text/buffer.h"

bool template_is_known(struct text_span source);
