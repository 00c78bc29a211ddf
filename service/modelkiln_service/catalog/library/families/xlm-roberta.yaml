modelkiln: 1
doc: XLM-RoBERTa, which is RoBERTa under other names.
family:
  model_type: xlm-roberta
  extends: [roberta]
  architectures:
    XLMRobertaModel: Encoder
    XLMRobertaForMaskedLM: MaskedLM
    XLMRobertaForCausalLM: MaskedLM
    XLMRobertaForSequenceClassification: SequenceClassifier
    XLMRobertaForTokenClassification: TokenClassifier
    XLMRobertaForQuestionAnswering: QuestionAnswerer
    XLMRobertaForMultipleChoice: MultipleChoice
  fields:
    vocab_size: 30522
