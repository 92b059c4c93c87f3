// Puts what the fabric found into words, for the log and for deltactl doctor.
#pragma once

#include "worker/net/fabric.h"

void report_fill(struct net_report *report, const struct fabric *fabric);
