/* The client's end of the TCP link. link.h has the rules. */
#pragma once

#include "client/lib/link/link.h"

enum status tcp_dial(const struct endpoint *endpoint, const struct dial *dial, struct link **link,
                     struct error *err);

/* The same inside TLS. */
enum status tcp_dial_tls(const struct endpoint *endpoint, const struct dial *dial,
                         struct link **link, struct error *err);
