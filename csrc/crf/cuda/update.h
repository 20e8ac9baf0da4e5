// One mean-field update, from the blurred tables to the rows that are splatted next.
#pragma once

#include "crf/cuda/inbox.h"
#include "crf/mean_field.h"

namespace torchops::crf {

// The terms that an update slices itself. The usual CRF has two.
constexpr int kMostInboxes = 2;

// A grid term's K(sending * Q), which the update turns into messages as it reads it.
template <class T>
struct GridInbox {
  const T* filtered;  // (batch, classes, points), or null for none
  direct::PerItem<T> receiving;
  const T* diagonal;
};

template <class T>
struct Update {
  EvenPanels panels;
  const T* logits;
  // (batch, points): each point's largest logit, beside which its messages might be rounded away.
  // The first update, which has no messages, writes it.
  T* peaks;
  int32_t* failed;  // if set, this is the first update: it is raised where there is no softmax
  Inbox<T> inboxes[kMostInboxes];  // none has a matrix
  int inbox_count;
  GridInbox<T> grid;
  // (batch, classes, points). It holds the other terms' messages if `has_collected`, then the
  // scores that wait for the last panel's, and at last the result.
  T* output;
  bool has_collected;
  Piece<T>* rows;  // (panels, batch, points, width) for Q; null unless a lattice is to read it
  T* planes;       // (batch, classes, points), for Q or the result; it may be null, or `output`
  Result result;
};

template <class T>
void update(const Update<T>& step);

// Makes the rows of a Q that is given, (batch, classes, points).
template <class T>
void pack(const EvenPanels& panels, const T* probabilities, Piece<T>* rows);

}  // namespace torchops::crf
