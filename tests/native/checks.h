// Each check runs on every instruction set that the host has, prints the results that are wrong,
// and returns how many are.
#pragma once

int check_recurrence();
int check_matmul();
