# Template syntax: a list or (a|b) is a uniform choice, <1-9> is a random integer, <name> is a fact or a
# rule, and a/an agrees with the next word. A variant's facts are expanded once and in order, so the image
# and its descriptions contain the same strings. The fact "key" becomes Graphic.key_text.
# Sentence punctuation goes outside quotations, so that a quotation is exactly the drawn string.

colors:
  {white: "#ffffff", cream: "#faf1d8", light gray: "#e4e5e8", light blue: "#a9d6f7", light green: "#a8e6a3",
   pink: "#f9b1cf", yellow: "#fbdc2e", orange: "#f78c1e", red: "#cc2020", green: "#1c8738", blue: "#1c62d6",
   teal: "#0b8385", purple: "#7332ab", brown: "#69411f", navy blue: "#12235a", dark green: "#11432a",
   gray: "#7a7d82", dark gray: "#323438", black: "#08080a"}
slice_colors: [red, green, blue, orange, yellow, purple, pink, gray, light blue]
desktop_colors: [teal, light blue, purple, navy blue, light gray, dark gray]

styles:
  sign: &print_style
    aspect_ratio: [0.6, 1.8]
    backgrounds: [white, white, white, cream, light gray, light blue, pink, yellow, red, green, blue, purple,
                  brown, navy blue, dark green, dark gray, black]
    foregrounds: [white, white, cream, yellow, black, black, navy blue, brown, dark green]
    fonts:  # [body, heading]
      - [DejaVuSans, DejaVuSans-Bold]
      - [DejaVuSans-Bold, DejaVuSans-Bold]
      - [DejaVuSans, DejaVuSans-BoldOblique]
      - [DejaVuSerif, DejaVuSerif-Bold]
      - [DejaVuSans, DejaVuSerif-BoldItalic]
      - [DejaVuSansMono, DejaVuSansMono-Bold]
      - [STIXGeneral, STIXGeneralBol]
      - [STIXGeneralBol, STIXGeneralBolIta]
      - [cmss10, cmss10]
      - [cmss10, cmb10]
  logo: {<<: *print_style, aspect_ratio: [0.85, 1.6]}
  chart: &screen_style
    aspect_ratio: [0.85, 1.8]
    backgrounds: [white, white, white, white, cream, light gray, dark gray, navy blue, black]
    foregrounds: [white, black]
    fonts:
      - [DejaVuSans, DejaVuSans-Bold]
      - [DejaVuSans, DejaVuSans]
      - [DejaVuSans, DejaVuSerif-Bold]
      - [cmss10, cmss10]
      - [STIXGeneral, STIXGeneralBol]
  screenshot: {<<: *screen_style, aspect_ratio: [0.65, 1.7]}

polygons:
  square: [[-0.9, -0.9], [0.9, -0.9], [0.9, 0.9], [-0.9, 0.9]]
  diamond: [[0, -1], [1, 0], [0, 1], [-1, 0]]
  triangle: [[0, -0.87], [1, 0.87], [-1, 0.87]]
  hexagon: [[0, -1], [0.87, -0.5], [0.87, 0.5], [0, 1], [-0.87, 0.5], [-0.87, -0.5]]
  shield: [[0, -1], [0.8, -0.75], [0.8, 0.2], [0.55, 0.62], [0, 1], [-0.55, 0.62], [-0.8, 0.2], [-0.8, -0.75]]
  star: [[0, -1], [0.24, -0.32], [0.95, -0.31], [0.38, 0.12], [0.59, 0.81], [0, 0.4], [-0.59, 0.81],
         [-0.38, 0.12], [-0.95, -0.31], [-0.24, -0.32]]
  lightning bolt: [[0.35, -1], [0.12, -0.2], [0.6, -0.2], [-0.35, 1], [-0.12, 0.2], [-0.6, 0.2]]
  plus sign: [[-0.3, -1], [0.3, -1], [0.3, -0.3], [1, -0.3], [1, 0.3], [0.3, 0.3], [0.3, 1], [-0.3, 1],
              [-0.3, 0.3], [-1, 0.3], [-1, -0.3], [-0.3, -0.3]]
  arrow: [[-1, -0.3], [0.1, -0.3], [0.1, -0.8], [1, 0], [0.1, 0.8], [0.1, 0.3], [-1, 0.3]]
  upward arrow: [[-0.3, 1], [-0.3, -0.1], [-0.8, -0.1], [0, -1], [0.8, -0.1], [0.3, -0.1], [0.3, 1]]

categories:
  region: [North, South, East, West, Central, Coast, Metro, Islands]
  city: [Austin, Denver, Boston, Miami, Oslo, Lima, Tokyo, Cairo, Perth, Dublin, Seoul, Paris]
  country: [Canada, Brazil, India, Kenya, Spain, Japan, Chile, Norway, Mexico, Italy]
  channel: [Email, Search, Social, Direct, Retail, Phone, Radio, Print]
  department: [Legal, Design, Finance, Support, Research, Admin, Media]
  plan: [Free, Basic, Plus, Pro, Team, Student, Family]

rules:
  name: (Al|Bel|Bran|Cor|Dal|El|Fen|Gar|Hal|Ist|Jun|Kel|Lum|Mar|Nor|Or|Pel|Quin|Ros|Sol|Tam|Ul|Ver|Wil|Yar|Zen)(a|e|i|o||)(by|dale|ford|ton|wick|ra|via|na|mont|lex|ria|sen|ley|do|wood|tis)
  capital_name: (AL|BEL|COR|DAL|FEN|HAL|KEL|LUM|MAR|NOR|QUIN|SOL|TAM|VER|ZEN)(A|I|O|)(RA|VIA|NA|MONT|LEX|TIS|DO|X)
  letter: (A|B|C|D|E|F|G|H|J|K|L|M|N|P|R|S|T|V|W|Z)
  person: (Ana|Ben|Chloe|Dev|Elena|Femi|Grace|Hugo|Iris|Jamal|Kenji|Lena|Mei|Omar|Priya|Sam|Tess|Yusuf)
  shop: <name> (Bakery|Books|Cafe|Pharmacy|Market|Hardware|Florist|Cycles|Deli|Outfitters|Gallery|Salon)
  brand: [<name>, <capital_name>, <name> (Labs|Studio|Coffee|Bank|Health|Energy|Foods|Travel|Media|Motors|& Co)]
  destination: (Library|Station|Museum|Harbor|Park|Trail|Beach|Clinic|Campus|Theater|Garden|Stadium)
  day: (Monday|Tuesday|Wednesday|Thursday|Friday|Saturday|Sunday)
  date: (January|February|March|April|May|June|July|August|September|October|November|December) <1-28>
  time: <1-9>(|:00|:15|:30|:45) (PM|pm)
  hours: [<6-11>(|:30) AM - <2-10>(|:30) PM, <6-11>am to <2-10>pm, "<6-11>:(00|30) - <15-22>:(00|30)"]
  price: $<2-18>(.00|.25|.49|.50|.75|.95|.99|)
  file: (report|budget|notes|invoice|photo|draft|backup|resume|slides)(|<1-99>|-<2015-2030>).(pdf|csv|txt|zip|png|docx)
  package: (fast|tiny|data|web|open|auto|py|net)(grid|log|cache|parse|queue|forms|sync|lint)
  tagline:
    - (Since|Established|Founded in) <1890-2025>
    - (Made|Built|Designed|Crafted) (for everyone|with care|to last|for tomorrow|by hand|for you)
    - (Fresh|Simple|Bold|Better|Honest|Bright) (ideas|choices|living|work|thinking)(| every day| for all)
  frame_shape: (circle|square|hexagon|shield)
  any_shape: (circle|ring|crescent|square|diamond|triangle|hexagon|shield|star|lightning bolt|plus sign|upward arrow)
  metric: (Sales|Revenue|Orders|Visits|Downloads|Sign-ups|Spending|Bookings|Complaints|Shipments|Energy Use|Profit)
  reads: (reads|says)

  plain_colors:
    - The heading is <accent> and the rest of the text is <foreground> on a/an <background> background.
    - It has a/an <background> background, a/an <accent> heading, and <foreground> lettering below.
  border_colors:
    - The background is <background>, with <foreground> text and a/an <accent> heading and border.
    - A/an <accent> border frames the <accent> and <foreground> lettering on a/an <background> background.
  banner_colors:
    - The heading sits on a/an <accent> banner, above <foreground> text on a/an <background> background.
    - A/an <accent> band runs across the top, and the text below it is <foreground> on <background>.
  footer_sentence:
    - (A line|Smaller text|A note) at the bottom <reads> "<footer>".
    - The (last|bottom) line <reads> "<footer>".
  window_colors:
    - The (window|interface) has <foreground> text on a/an <background> background.
    - (Its|The) main text is <foreground> (on|against) a/an <background> background.
  button_sentence:
    - A/an <accent> button (below|underneath) (reads|says|is labeled) "<button>".
    - A/an <accent> button labeled "<button>" (sits|appears) (below|underneath).
  logo_background:
    - The (design|whole design) is flat and simple, set against a (plain|solid) <background> background.
    - The background is (plain|solid) <background>, with empty space around the (design|logo).
    - A (plain|solid) <background> background surrounds the (flat|simple) design.
  icon_style:
    - The design is flat and simple, with (clean|crisp) edges and no (text|lettering).
    - It is drawn in a flat, minimal style without any (text|words or letters).

  chart_intro:
    - A <chart> (is titled|has the title|carries the title|is headed) "<key>".
    - A <chart> appears under the (title|heading) "<key>".
  chart_alt: A <chart> titled "<key>".
  category_list: (The <mark>s are labeled|Its categories are|The categories are) <names>.
  largest_category:
    - <category_list> The <superlative> <mark> (belongs to|represents) <largest>.
    - It compares <names>, with <largest> having the <superlative> <mark>.
  largest_with_value:
    - <category_list> The <superlative> <mark> is <largest>, (at|with a value of) <value>.
    - It compares <names>, with <largest> having the <superlative> <mark> at <value>.
  line_rising: The line (rises|climbs|trends upward) (over the years <start> to <end>|between <start> and <end>).
  line_falling: The line (falls|declines|trends downward) (over the years <start> to <end>|between <start> and <end>).
  line_peak: The line (rises|climbs) from <start> to a peak in <middle>, then (falls|declines) through <end>.
  line_dip: The line (falls|drops) from <start> to a low in <middle>, then (rises|recovers) through <end>.
  line_values: The (labeled values|values) (start|begin) at <start_value> and (end|finish) at <end_value>.
  line_rising_with_values: [<line_rising> <line_values>, The line (rises|climbs) from <start_value> in <start> to <end_value> in <end>.]
  line_falling_with_values: [<line_falling> <line_values>, The line (falls|drops) from <start_value> in <start> to <end_value> in <end>.]
  line_peak_with_values: <line_peak> <line_values>
  line_dip_with_values: <line_dip> <line_values>
  scatter_rising: (The points trend upward, so the measures rise together|The points form a rising band, showing a positive relationship).
  scatter_falling: (The points trend downward as the horizontal values increase|The points form a falling band, showing a negative relationship).
  scatter_none: The points are (widely scattered|spread across the plot) with no clear trend.

sign:
  hours:
    facts:
      heading: [<shop>, (OPENING|BUSINESS|STORE|OFFICE) HOURS, (Opening|Summer|Winter|Visiting) Hours]
      line1: [(Monday|Tuesday) (to|-) (Thursday|Friday), (Mon|Tue)-(Thu|Fri), Weekdays]
      main: <hours>
      footer: [Closed (Sundays|on weekends|on holidays|<date>), Saturday <hours>, Call 555-<1000-9999>]
      key: <main>
    paragraph:
      - - A sign headed "<heading>" (gives|lists) the hours "<main>" for "<line1>".
        - A/an <background> sign <reads> "<heading>" and (gives|lists) the hours as "<main>" for "<line1>".
      - <footer_sentence>
      - <sign_colors>
    alt:
      - A sign headed "<heading>" with the hours "<main>" for "<line1>".
      - A/an <background> sign headed "<heading>" listing the hours "<main>".
  warning:
    facts:
      heading: (WARNING|CAUTION|DANGER|NOTICE|ATTENTION|Warning|Caution)
      main:
        - (WET|SLIPPERY|UNEVEN|ICY|HOT) (FLOOR|SURFACE|STEPS|RAMP|WALKWAY)
        - (NO PARKING|NO ENTRY|NO SWIMMING|NO DOGS|NO BICYCLES|NO SMOKING)(| AT ANY TIME| BEYOND THIS POINT)
        - (Hard hats|Gloves|Safety glasses|Visitor badges|Permits) (required|required in this area)
        - (Road|Bridge|Trail|Elevator|Pool|Gate <1-30>) closed (for repairs|until <date>|on <day>)
        - (High Voltage|Deep Water|Falling Rocks|Low Clearance|Forklift Traffic|Thin Ice)
      footer: [(Report problems to|For help call) 555-<1000-9999>, By order of <name> (County|Council), Thank you for your cooperation]
      key: <main>
    paragraph:
      - - A (warning sign|notice) <reads> "<main>" (under|below) the heading "<heading>".
        - A/an <background> sign headed "<heading>" carries the message "<main>".
      - <footer_sentence>
      - <sign_colors>
    alt: A/an <background> sign (reading|that says) "<heading>" (and|above) "<main>".
  direction:
    facts:
      heading: [<name> <destination>, (Gate|Platform|Room|Terminal|EXIT) <1-60>, (Visitor|Staff|Main|North) (Parking|Entrance|Lobby)]
      symbol: (arrow|upward arrow)
      footer: [<2-19>00 (m|feet|yards), <2-25> minute walk, <1-9>.<1-9> (miles|km), (Follow|Use) the marked (path|route)]
      key: <heading>
    paragraph:
      - - A (directional|wayfinding) sign <reads> "<heading>" above a/an <accent> <symbol>.
        - A sign with a/an <accent> <symbol> points the way to "<heading>".
      - <footer_sentence>
      - <sign_colors>
    alt: A/an <background> (directional |)sign reading "<heading>" with a/an <symbol>.
  sale:
    facts:
      heading: [(SUMMER|WINTER|FLASH|MOVING|GARAGE|CLEARANCE) SALE, (Spring|Holiday|Weekend|Anniversary) Sale]
      main: [<1-7>(0|5)% OFF, Up to <1-7>(0|5)% off, Save <1-7>(0|5)%, (Shoes|Books|Plants|Shirts|Toys|Lamps) from <price>, Buy <2-4> get 1 free]
      footer: [(Ends|Through|Starts) (<date>|<day>), (Only at|At) <shop>]
      key: <main>
    paragraph:
      - - A (promotional sign|poster) announces "<heading>" with the offer "<main>".
        - A sale sign <reads> "<main>" (under|below) the heading "<heading>".
      - <footer_sentence>
      - <sign_colors>
    alt: A/an <background> (sign|poster) reading "<heading>" and "<main>".
  menu:
    facts:
      heading: [<name> (Cafe|Diner|Kitchen|Bistro), (Lunch|Daily|<day>) (Menu|Specials), <capital_name> (GRILL|CAFE|DELI)]
      line1: (Tomato|Lentil|Chicken|Onion|Pumpkin|Garden) (Soup|Salad|Pie)
      line1_price: <price>
      line2: (Turkey|Veggie|Tuna|Cheese|Steak|Falafel) (Wrap|Sandwich|Burger|Bowl)
      line2_price: <price>
      line3: (Lemon|Mango|Peach|Berry|Vanilla|Apple) (Tart|Tea|Cake|Smoothie)
      line3_price: <price>
      key: <heading>
    paragraph:
      - A menu(| board) (is headed|has the heading|is titled) "<heading>".
      - - It (lists|offers) "<line1>" for <line1_price>, "<line2>" for <line2_price>, and "<line3>" for <line3_price>.
        - The items are "<line1>" at <line1_price>, "<line2>" at <line2_price>, and "<line3>" at <line3_price>.
      - <sign_colors>
    alt: A/an <background> menu (headed|titled) "<heading>" (listing items and prices|with "<line1>" for <line1_price>).
  event:
    facts:
      heading: (<name>|Spring|Community|Harvest|Downtown) (Jazz|Film|Book|Craft|Food|Science|Poetry) (Festival|Night|Fair)
      main: <date>(| at <time>)
      line1: <name> (Hall|Park|Library|Theater|Square)
      footer: [(Tickets|Admission) $<5-60>, Free (entry|admission), All ages welcome]
      key: <heading>
    paragraph:
      - (An event poster|A poster|A flyer) (announces|advertises) "<heading>".
      - - It gives the date as "<main>" and the venue as "<line1>", and the last line <reads> "<footer>".
        - The date "<main>" appears above the location "<line1>". <footer_sentence>
      - <sign_colors>
    alt: A/an <background> (poster|flyer) for "<heading>" with the date "<main>".

chart:
  bar:
    facts: &bar_facts
      chart: (|vertical )bar chart
      mark: bar
      superlative: (tallest|highest)
      dimension: (Region|City|Country|Channel|Department|Plan)
      key: [(|<name> |Total |Average |Monthly )<metric> by <dimension>, "<metric> (by|per) <dimension>, <2005-2030>"]
    paragraph: &bar_paragraph
      - <chart_intro>
      - <finding>
      - - The bars are <accent> (on|against) a/an <background> background(|, with <foreground> labels).
        - The chart uses <accent> bars and <foreground> text on a/an <background> background.
    alt: &bar_alt [<chart_alt>, A <chart> titled "<key>" with <accent> bars.]
  horizontal_bar:
    facts: {<<: *bar_facts, chart: horizontal bar chart, superlative: longest}
    paragraph: *bar_paragraph
    alt: *bar_alt
  pie:
    facts:
      mark: (slice|segment)
      superlative: (largest|biggest)
      dimension: (Region|City|Country|Channel|Department|Plan)
      key: (|<name> |Share of |<2005-2030> )<metric> by <dimension>
    paragraph:
      - <chart_intro>
      - <finding>
      - The <mark>s are <slice_colors> (on|against) a/an <background> background.
    alt: <chart_alt>
  line:
    facts:
      chart: line (chart|graph)
      key: [(Annual|Yearly|<name>) <metric>, <metric> (at <shop>|in <name>|per Year|Over Time)]
    paragraph:
      - <chart_intro>
      - <finding>
      - - It is drawn in <accent> on a/an <background> background, with years along the horizontal axis.
        - The chart has a/an <accent> line and <foreground> labels on a/an <background> background.
    alt: [<chart_alt>, A <chart> titled "<key>" covering <start> to <end>.]
  scatter:
    facts:
      chart: scatter (plot|chart)
      x_label: (Age|Price|Distance|Temperature|Rainfall|Weight|Hours|Humidity|Depth)
      y_label: (Score|Yield|Demand|Cost|Output|Speed|Growth|Sales)
      key: [<y_label> (vs|by|and) <x_label>(| in <name>), <name> (Study|Survey|Trial) Results]
    paragraph:
      - <chart_intro>
      - - The horizontal axis is labeled "<x_label>" and the vertical axis "<y_label>".
        - It plots "<y_label>" against "<x_label>".
      - <finding>
      - The (dots|markers) are <accent> (on|against) a/an <background> background.
    alt: [<chart_alt>, A <chart> titled "<key>" with <accent> points.]

screenshot:
  error:
    facts:
      title: [Error, <name> (Sync|Editor|Mail|Installer)]
      key:
        - (Could not|Unable to|Failed to) (open|save|upload|delete|print) <file>
        - (Connection|Payment|Update|Installation|Upload|Backup) (failed|timed out|was interrupted)
        - (Printer|Server|Device|Page|Account) (not found|unavailable|not responding)
      detail: ["Error code: <100-9999>", Try again in <2-59> (minutes|seconds), Check your (connection|settings|permissions) and try again]
      button: (OK|Retry|Close|Try Again|Dismiss)
    widgets: {key: heading, detail: text, button: button}
    paragraph:
      - (An error dialog <reads>|A screenshot of an error dialog has the message|A dialog box reports the error) "<key>".
      - (Smaller text|The line below) (reads|says|adds) "<detail>"(|, and the window is titled "<title>").
      - <button_sentence>
      - <window_colors>
    alt: (An error dialog|A dialog box) (reading|with the message) "<key>".
  confirmation:
    facts:
      title: [Confirm, <name> (Drive|Photos|Notes|Office)]
      button: (Delete|Remove|Archive|Share|Restore|Move)
      key: <button> (<file>|<2-99> items|<2-40> photos|this folder|<2-60> messages)?
      detail: (This applies to all your devices|Your team will be notified|Please confirm to continue|This may take <2-15> minutes)
      cancel: (Cancel|Not Now|Go Back)
    widgets: {key: heading, detail: text, button: button}
    paragraph:
      - A (confirmation dialog|dialog box) asks "<key>" above the (line|note) "<detail>".
      - - The buttons are labeled "<cancel>" and "<button>".
        - It offers a/an <accent> "<button>" button and an outlined "<cancel>" button.
      - <window_colors>
    alt: A (confirmation dialog|dialog box) asking "<key>" with "<cancel>" and "<button>" buttons.
  sign_in:
    facts:
      title: <name>
      key: (Sign in to <title>|Log in to <title>|Welcome back|Member Login|Access your account)
      user: (Email|Username|Email address|Phone number|Account ID)
      secret: (Password|Passcode|PIN)
      button: (Sign In|Log In|Continue|Next)
    widgets: {key: heading, user: field, secret: field, button: button}
    paragraph:
      - A (screenshot of a sign-in form has the heading|sign-in form is headed|login screen is headed) "<key>".
      - (It has fields labeled|The input fields are labeled|The form asks for) "<user>" and "<secret>".
      - <button_sentence>
      - <window_colors>
    alt: A (sign-in form|login screen) headed "<key>" with "<user>" and "<secret>" fields.
  settings:
    facts:
      title: <name>
      key: (Account|General|Device|App|Advanced|System) (Settings|Preferences|Options)
      first: (Dark mode|Notifications|Bluetooth|Auto-save|Location access|Sounds)
      first_state: (on|off)
      second: (Automatic updates|Email alerts|Cloud backup|Spell check|Battery saver)
      second_state: (on|off)
      button: (Save|Apply|Done|Update)
    widgets: {key: heading, first: toggle, second: toggle, button: button}
    paragraph:
      - A (screenshot of a settings panel has the heading|settings screen is headed|settings window is headed) "<key>".
      - (It has toggle switches for|The switches are labeled|Toggles appear for) "<first>" and "<second>".
      - <button_sentence>
      - <window_colors>
    alt: A settings (screen|panel) headed "<key>" with toggles for "<first>" and "<second>".
  web_page:
    facts:
      title: (www.|)<package>.(com|org|io|net)
      key: (Plan|Build|Launch|Share|Track|Design|Manage) your (next trip|projects|ideas|budget|store|garden|workouts)(| faster| with <name>| in minutes| today)
      detail: [Plans from <price> a month, Free for <7-60> days, (Trusted|Used) by <12-900> (teams|schools|families), <tagline>]
      button: (Get Started|Learn More|Sign Up|Try It Free|Shop Now|Download)
    widgets: {key: heading, detail: text, button: button}
    paragraph:
      - A (screenshot of a web page has|web page carries|website displays) the headline "<key>".
      - (Smaller text|The line below) <reads> "<detail>"(|, and the address at the top is "<title>").
      - <button_sentence>
      - <window_colors>
    alt: A web page with the headline "<key>"(| and a button labeled "<button>").
  chat:
    facts:
      title: <person>(| <name>)
      key: (Are you free|Can we meet|Want to get coffee|Could you call me) (on <day>|at <time>|tomorrow|on <date>)?
      reply: (Sure|Yes|Of course), (that works for me|sounds good|I will bring <person>|count me in)
      last: (Great|Perfect|Thanks), (talk soon|I will tell <person>|it is on my calendar)
    widgets: {key: incoming, reply: outgoing, last: incoming}
    paragraph:
      - A (screenshot of a chat|text conversation) with "<title>" (opens with|begins with) the question "<key>" in a/an <foreground> bubble.
      - (The reply <reads>|The answer is) "<reply>" and the (last|final) message <reads> "<last>".
      - The (background is <background> and the reply bubble is <accent>|reply is in a/an <accent> bubble, and the background is <background>).
    alt: A (chat|text conversation) with "<title>" that has the (question|message) "<key>" at the top.
  terminal:
    facts:
      title: (Terminal|bash|zsh|Console)
      target: <package>
      command: (pip install|npm install|make|cargo build -p|docker build) <target>
      prompt: $ <command>
      progress: (Reading|Checking|Resolving) <2-240> (files|packages|dependencies)
      key: ["(Error|ERROR|fatal): (permission denied|<target> not found|disk full|exit code <1-127>)", (Done|Finished|Completed) in <1-59>.<0-9>s]
      cursor: $
    widgets: {prompt: text, progress: text, key: text, cursor: text}
    paragraph:
      - A (screenshot of a terminal|terminal window) shows the command "<command>" (followed by the output|and the result) "<key>".
      - (An earlier line of output|The first line of output) <reads> "<progress>".
      - The monospaced text is <foreground> on a/an <background> background.
    alt: A terminal showing the command "<command>" and the (output|result) "<key>".

logo:
  emblem:
    facts: {name: <brand>, shape: <any_shape>, key: <name>}
    paragraph:
      - &name_intro A logo (reads|displays the name|spells out) "<name>" in <foreground> (letters|lettering|type).
      - &shape_sentence A/an <accent> <shape> (sits|appears|is placed) <position> the name(| as its emblem).
      - <logo_background>
    alt: &emblem_alt
      - A logo with the name "<name>" and a/an <accent> <shape>.
      - The "<name>" logo, with a/an <accent> <shape> on a/an <background> background.
  emblem_with_tagline:
    facts: {name: <brand>, shape: <any_shape>, tagline: <tagline>, key: <name>}
    paragraph:
      - *name_intro
      - &tagline_sentence (A tagline|Smaller text|A smaller line) (below|under|beneath) the name <reads> "<tagline>".
      - *shape_sentence
      - The background is (|plain |solid )<background>.
    alt: *emblem_alt
  wordmark:
    facts: {name: <brand>, tagline: <tagline>, key: <name>}
    paragraph: [*name_intro, *tagline_sentence, <logo_background>]
    alt: A logo reading "<name>" (with the tagline "<tagline>"|in <foreground> on a/an <background> background).
  named_monogram:
    facts:
      initials: <letter>
      name: <initials>(a|e|i|o|u)(l|r|n|v|st|m)(ara|ion|ex|ona|ify|ero|ica)(| Group| Partners| Design| Hotel)
      shape: <frame_shape>
      key: <name>
    paragraph:
      - *name_intro
      - A/an <accent> <shape> <position> the name (holds|contains) the letter "<initials>" in <background>.
      - <logo_background>
    alt: A logo with the name "<name>" and the letter "<initials>" in a/an <accent> <shape>.
  monogram:
    facts: {initials: <letter><letter>, shape: <frame_shape>, key: <initials>}
    paragraph:
      - A (monogram logo|logo) (has|sets) the letters "<initials>" inside a/an <accent> <shape>.
      - The (letters|initials) are <background> and (are centered in|sit in the middle of) the shape.
      - <logo_background>
    alt: A (monogram|logo) with the letters "<initials>" in a/an <accent> <shape>.
  icon:
    facts: {shape: <any_shape>, key: ""}
    paragraph:
      - (An icon|A simple icon) consists of a/an <accent> <shape> centered on a (plain|solid) <background> background.
      - <icon_style>
    alt: A/an <accent> <shape> icon on a/an <background> background.
  nested_icon:
    facts: {shape: <frame_shape>, inner_shape: (star|lightning bolt|plus sign|triangle|diamond|upward arrow), key: ""}
    paragraph:
      - (An icon|A logo) (consists of|features) a/an <background> <inner_shape> inside a/an <accent> <shape>.
      - It is centered on a (plain|solid) <background> background.
      - <icon_style>
    alt: An icon of a/an <background> <inner_shape> inside a/an <accent> <shape>.
