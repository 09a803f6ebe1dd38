# Others' results on each dataset's test split, x100, by the COCO caption protocol. None was measured here.
stanford-paragraphs:
  - system: Regions-Hierarchical, Krause et al. 2017
    read_in: README of soloist97/region-hierarchical-pytorch
    scores: {bleu1: 41.90, bleu2: 24.11, bleu3: 14.23, bleu4: 8.69, meteor: 15.95, cider: 13.52}
  - system: Self-critical with trigram penalty, Melas-Kyriazi et al. 2018
    read_in: lukemelas/image-paragraph-captioning, issue 8
    scores: {bleu1: 43.54, bleu2: 27.44, bleu3: 17.33, bleu4: 10.58, meteor: 17.86, cider: 30.63}
  - system: HSGED, 2020
    read_in: its abstract
    scores: {cider: 36.02}
  - system: TCTSP, 2024
    read_in: README of tt0059/TCTSP
    scores: {cider: 41.67}
flickr8k:
  - system: Show and Tell (NIC)
    read_in: a later single-caption study, which quotes it
    scores: {bleu1: 63.3, bleu2: 41.4, bleu3: 27.0}
    caution: &brevity Flickr8k figures of that period may be without BLEU's brevity penalty, which would raise them.
  - system: Soft attention
    read_in: a later single-caption study, which quotes it
    scores: {bleu1: 66.2, bleu2: 42.4, bleu3: 28.2, bleu4: 18.0, meteor: 17.31}
    caution: *brevity
  - system: Show, Attend and Tell (soft), Xu et al. 2015
    scores: {bleu1: 67.0, bleu4: 19.5, meteor: 18.93}
    caution: *brevity
  - system: Show, Attend and Tell (hard), Xu et al. 2015
    scores: {bleu1: 67.0, bleu4: 21.3, meteor: 20.30}
    caution: *brevity
coco:
  - system: ExpansionNet v2
    read_in: README of jchenghu/ExpansionNet_v2
    scores: {bleu4: 41.5, cider: 140.4}
    caution: &karpathy The published COCO figures are for Karpathy's test split.
  - system: BLIP-base
    read_in: salesforce/LAVIS, docs/benchmark.rst
    scores: {bleu4: 39.9, cider: 133.5}
    caution: *karpathy
  - system: Transformer on regions, cross-entropy
    read_in: README of YehLi/xmodaler
    scores: {bleu4: 35.8, cider: 116.6}
    caution: *karpathy
  - system: Transformer on regions, self-critical
    read_in: README of YehLi/xmodaler
    scores: {bleu4: 39.2, cider: 130.0}
    caution: *karpathy
flickr30k:
  - system: Unified VLP
    read_in: README of LuoweiZhou/VLP
    scores: {bleu4: 30.1, cider: 67.4}
