// Integer helpers. The macros evaluate their arguments more than once.
#pragma once

#include <sys/param.h> // MIN and MAX

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CEIL_DIV(value, divisor) (((value) + (divisor)-1) / (divisor))
#define ROUND_UP(value, multiple) (CEIL_DIV(value, multiple) * (multiple))
