// One term's tables, and the traffic between them and a chunk of points.
#pragma once

#include <new>
#include <vector>

#include "common/runtime.h"
#include "crf/mean_field.h"
#include "lattice/cpu/chains.h"
#include "lattice/cpu/steps.h"
#include "lattice/panels.h"

namespace torchops::crf {

using lattice::Chunk;
using lattice::Lookahead;
using lattice::Panel;
using lattice::plan_panels;
using lattice::Stencil;
using lattice::TableLookahead;

template <class T>
class Messenger {
 public:
  Messenger(const Term<T>& term, int64_t batch, int classes)
      : term_(term),
        scale_(lattice::splat_scale(term.topology, term.scale)),
        groups_(batch / term.topology.items),
        rows_(lattice::table_rows(term.topology)),
        diagonal_(round_up(classes, lattice::kMaxWidth<T>), 1) {
    if (!term.is_matrix) std::copy_n(term.compatibility, classes, diagonal_.begin());
    for (const Panel& panel : plan_panels<T>(classes)) {
      const int64_t size = groups_ * rows_ * panel.width;
      tables_.push_back({panel, Buffer<T>(size), Buffer<T>(size)});
    }
  }

  const Term<T>& term() const { return term_; }

  void look_ahead(int64_t batch, Lookahead& lookahead) const {
    lookahead.add(term_.topology, side(), item(batch));
    lookahead.add(term_.receiving + batch * term_.factor_stride, 1, 0);
  }

  void look_ahead(int64_t batch, int64_t tile, std::vector<TableLookahead<T>>& lookaheads) const {
    for (const Tables& tables : tables_) {
      lookaheads.emplace_back(term_.topology, tile_index(batch, tile),
                              tables.blurred.data() + offset(batch, tables), tables.panel.width);
    }
  }

  // Makes the chunk's corners in `place`, with `factors` folded into their weights.
  void locate(int64_t batch, const Chunk& chunk, const T* factors, Stencil<T>* place) const {
    new (place) Stencil<T>(term_.topology, side(), {item(batch), chunk.begin, chunk.count});
    place->multiply(factors + batch * term_.factor_stride + chunk.begin);
  }

  // Adds one panel's messages to `rows`. A matrix compatibility is left to the caller.
  void receive(int64_t batch, const Stencil<T>& stencil, const Lookahead& lookahead, size_t panel,
               T* rows) const {
    const Tables& tables = tables_[panel];
    add_slice(stencil, lookahead, tables.blurred.data() + offset(batch, tables), tables.panel.width,
              &diagonal_[tables.panel.first], rows);
  }

  void clear(int64_t batch, int64_t tile) const {
    for (const Tables& tables : tables_) {
      clear_tile(term_.topology, tile_index(batch, tile), tables.panel.width,
                 tables.splatted.data() + offset(batch, tables));
    }
  }

  void send(int64_t batch, const Stencil<T>& stencil, const Lookahead& lookahead, size_t panel,
            const T* rows) const {
    const Tables& tables = tables_[panel];
    splat_chunk(stencil, lookahead, rows, scale_, tables.panel.width,
                tables.splatted.data() + offset(batch, tables));
  }

  // Makes what was sent ready to be received.
  void deliver(bool is_last) {
    for (Tables& tables : tables_) {
      const int width = tables.panel.width;
      const lattice::Table<T> table{tables.splatted.data(), groups_, width};
      finish_splat(term_.topology, table);
      blur(term_.topology, table, false);
      std::swap(tables.blurred, tables.splatted);
      if (is_last) tables.splatted = {};  // makes room for the output
    }
  }

 private:
  struct Tables {
    Panel panel;
    Buffer<T> blurred;
    Buffer<T> splatted;
  };

  lattice::Side<T> side() const { return {lattice::kPoints, term_.weights}; }
  int64_t item(int64_t batch) const { return groups_ > 1 ? 0 : batch; }

  int64_t tile_index(int64_t batch, int64_t tile) const {
    return item(batch) * lattice::Tiling(term_.topology).per_item() + tile;
  }

  int64_t offset(int64_t batch, const Tables& tables) const {
    return groups_ > 1 ? batch * rows_ * tables.panel.width : 0;
  }

  Term<T> term_;
  T scale_;
  int64_t groups_;
  int64_t rows_;
  std::vector<T> diagonal_;
  std::vector<Tables> tables_;
};

}  // namespace torchops::crf
