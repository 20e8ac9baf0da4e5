// A splat of one point, which must print 7. From -O1 up, g++ 12.2 prints 0 unless it is given
// -fno-delete-null-pointer-checks: it addresses the weights from a null base, and drops the loop.

#include <cstdio>

struct Stencil {
  int rows[33][64];
  double weights[33][64];
  int corners, count;
};

__attribute__((noinline)) static void splat(const Stencil& s, const double* data, double* table) {
  for (int p = 0; p < s.count; ++p) {
    if (s.rows[0][p] == 0) continue;
    const double value = data[p];
    for (int c = 0; c < s.corners; ++c)
      table[s.rows[c][p]] += value * s.weights[c][p];
  }
}

int main(int argc, char**) {
  Stencil stencil{};                       // A static one would hide the bug at -O2.
  stencil.corners = stencil.count = argc;  // 1, which the compiler cannot know
  stencil.rows[0][0] = 1;
  stencil.weights[0][0] = 1;
  const double data[] = {7};
  double table[2] = {};
  splat(stencil, data, table);
  std::printf("%g\n", table[1]);
}
