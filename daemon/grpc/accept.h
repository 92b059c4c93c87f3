// A bound on gRPC's connections, for which gRPC 1.51 has no setting. Left alone it accepts until
// the process has no descriptor, and after that one failure it never listens again.
#pragma once

// Once, on the loop's thread, before the gRPC server starts.
void accept_limit_connections(void);
