/* Moves for links whose client is on this host: the worker copies, a little at each bulk_step(). */
#pragma once

#include "daemon/bulk/move.h"

/* A link's start_move. It reaches the pieces through the link's borrow() and give_back(). */
void copy_start(struct move *move);
