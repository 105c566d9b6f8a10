/* A packet is a header, and then a body of extras, a key and a value. Numbers are big-endian. */
#pragma once

#include "daemon/front/memcached/commands/request.h"

enum {
    PACKET_AT_MAGIC = 0,       /* u8 */
    PACKET_AT_OPCODE = 1,      /* u8 */
    PACKET_AT_KEY_SIZE = 2,    /* u16 */
    PACKET_AT_EXTRAS_SIZE = 4, /* u8, and then a byte that is unused */
    PACKET_AT_RESULT = 6,      /* u16, in an answer */
    PACKET_AT_BODY_SIZE = 8,   /* u32 */
    PACKET_AT_OPAQUE = 12,     /* 4 bytes that the answer repeats */
    PACKET_AT_CAS = 16,        /* u64 */
    PACKET_HEADER_SIZE = 24
};

enum packet_result {
    RESULT_OK = 0x00,
    RESULT_NOT_FOUND = 0x01,
    RESULT_EXISTS = 0x02,
    RESULT_TOO_LARGE = 0x03,
    RESULT_INVALID = 0x04,
    RESULT_NOT_STORED = 0x05,
    RESULT_NOT_A_NUMBER = 0x06,
    RESULT_UNKNOWN_COMMAND = 0x81,
    RESULT_NO_MEMORY = 0x82,
    RESULT_INTERNAL_ERROR = 0x84
};

/* The words that memcached sends with a result other than RESULT_OK. */
const char *mc_result_text(enum packet_result result);

/* The protocol's parse(), refuse_value() and answer(), and its mc_stat_writer. */
struct front_parsed mc_binary_parse(struct front_parser *parser, struct bytes input,
                                    struct front_request *head);
void mc_binary_refuse_value(struct front_context *context, struct front_request *head);
struct front_answer mc_binary_answer(uint8_t *out, const struct front_request *head,
                                     const struct front_outcome *outcome, struct bytes value,
                                     uint64_t now_ms);
uint8_t *mc_binary_write_stat(uint8_t *out, const struct mc_request *request, const char *name,
                              const char *value);
