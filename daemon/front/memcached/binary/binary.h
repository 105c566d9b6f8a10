/* memcached's binary protocol, with its quiet commands and without SASL. */
#pragma once

#include "daemon/front/engine/protocol.h"

enum { MC_BINARY_MAGIC = 0x80 }; /* the first byte of every request */

extern const struct front_protocol mc_binary_protocol;
