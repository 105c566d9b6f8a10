#pragma once

#define KVD_VERSION "0.2.0"
