// The units that figures are shown in. They are reals, so that no division rounds.
#pragma once

#define MS_PER_S 1e3
#define BYTES_PER_MB 1e6
#define BYTES_PER_GB 1e9
