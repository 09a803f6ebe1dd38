description: How many photos do I need? A tuned vision-language model against a small decoder, on Flickr8k.
recipes: [smolvlm-captions, siglip-transformer]
photos: [0, 50, 200, 1000]
