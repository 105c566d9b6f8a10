/* The parser of memcached's text protocol: a pure function from bytes to one request. */
#pragma once

#include "daemon/front/memcached/commands/request.h"

enum {
    MC_MAX_OPEN_LINE = 2048,  /* a line whose end has not come yet */
    MC_MAX_LINE = 16 << 10,   /* a line that came whole, with its end */
    MC_MAX_GET_LINE = 4 << 20 /* takes the place of both for get, gets, gat and gats */
};

enum mc_verdict {
    MC_PARSED,
    MC_MALFORMED,   /* the request answers with the error */
    MC_OVERSIZE,    /* its value is too large; the request is as after mc_refuse_value() */
    MC_SHORT_LINE,  /* there is no request yet */
    MC_SHORT_VALUE, /* the request is whole but for its value's bytes */
    MC_LONG_LINE,   /* nothing after it can be understood */
    MC_HTTP         /* a web client has the wrong port */
};

struct mc_parsed {
    enum mc_verdict verdict;
    size_t size; /* what the request takes of the input. That may be more than has come. */
};

/*
 * Parses the request that input starts with. The caller knows that its first `searched` bytes
 * hold no line end, which keeps a long line that arrives slowly from being searched many times.
 */
struct mc_parsed mc_parse(struct bytes input, size_t searched, size_t max_value,
                          struct mc_request *request);

/* The protocol's decode_key(), for the meta flag b. The result is empty if key is not base64. */
struct bytes mc_decode_key(struct bytes key, uint8_t scratch[WIRE_MAX_KEY]);
