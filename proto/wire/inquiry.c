#include "proto/wire/inquiry.h"

bool session_row_encode(struct encoder *out, const struct session_row *row)
{
    struct encoder longer = *out;

    encode_text(&longer, row->address);
    encode_text(&longer, row->link);
    encode_text(&longer, row->user);
    encode_u8(&longer, row->is_member);
    encode_u64(&longer, row->age_ms);
    encode_u64(&longer, row->ops);
    encode_u64(&longer, row->bytes_in);
    encode_u64(&longer, row->bytes_out);
    if (!longer.failed)
        *out = longer;
    return !longer.failed;
}

void session_row_decode(struct decoder *in, struct session_row *row)
{
    decode_text(in, row->address, sizeof row->address);
    decode_text(in, row->link, sizeof row->link);
    decode_text(in, row->user, sizeof row->user);
    row->is_member = decode_u8(in) != 0;
    row->age_ms = decode_u64(in);
    row->ops = decode_u64(in);
    row->bytes_in = decode_u64(in);
    row->bytes_out = decode_u64(in);
}
